// A tensor of a model that a checkpoint stores under another name, in another order, or as several tensors.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "headrace/internal/records.h"

namespace headrace {

// It says where the values rest. Nothing is copied for it.
struct StoredWeight {
  std::string name;
  Shape shape;           // Of the values as they rest.
  StorageFormat format;  // That of the widest part, or float32 if it is a dtype that does not hold the others.
  std::vector<StoredRows> parts;
  DType dtype = DType::kF32;  // One that holds the values exactly.
  // How the model sees the values, if that is transposed or in another shape.
  std::optional<View> view{};

  const Shape& shown_shape() const { return view ? view->sizes : shape; }
};

// With its last two dimensions exchanged.
View transposed(View view);
// The same values, shown with their last two dimensions exchanged. `weight` has no view yet.
StoredWeight transposed(StoredWeight weight);

// The values as the model sees them, for reading once and in order. `store` is as for `rearranged`.
Weight shown_values(const StoredWeight& weight, const WeightStore* store = nullptr);

}  // namespace headrace
