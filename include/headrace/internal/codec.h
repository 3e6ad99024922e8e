// What the engine needs of a format. A new format is one subclass of Codec, and no other code knows its name.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "headrace/internal/device_program.h"
#include "headrace/internal/encoding.h"
#include "headrace/kernels.h"

namespace headrace {

class RoundedMatrix;

// A block of a weight's rows and columns, in memory and in its stored format.
struct EncodedRows {
  const Codec* codec = nullptr;
  std::array<const std::byte*, kMostPlanes> planes{};  // Each points to the start of the first row's grid row.
  std::int64_t row_length = 0;                         // Of the whole weight.
  std::int64_t first_row = 0;                          // Counted from where the planes' grids begin.
  std::int64_t rows = 0;
  std::int64_t first_column = 0;
  std::int64_t columns = 0;

  // The start of the grid row that serves this block's row number `row`.
  const std::byte* grid_row(std::size_t plane, std::int64_t row) const;
  // Both count from this block's own first row or column.
  EncodedRows with_rows(std::int64_t first, std::int64_t count) const;
  EncodedRows with_columns(std::int64_t first, std::int64_t count) const;
};

// Whole rows of a weight, in a device's block of memory and in their stored format.
struct PlacedRows {
  const Codec* codec = nullptr;
  std::array<std::uint64_t, kMostPlanes> planes{};  // Each is the offset of the first row's grid row.
  std::int64_t columns = 0;
  std::int64_t first_row = 0;  // Counted from where the planes' grids begin.
  std::int64_t rows = 0;

  // The bytes of the grid rows that serve these rows, as a matrix.
  DeviceArray plane(std::size_t number) const;
};

// What a codec's integer product takes.
struct IntegerInputs {
  Orientation orientation = Orientation::kOutIn;
  // Of every eight activations the four even ones come first, as in a word whose low half-bytes are taken first.
  bool evens_first = false;

  friend bool operator==(const IntegerInputs&, const IntegerInputs&) = default;
};

// A codec is immutable, is called from several threads at once, and must outlive every weight in its format.
class Codec {
 public:
  explicit Codec(Encoding encoding) : encoding_(std::move(encoding)), format_{DType::kF32, false, this} {}
  Codec(const Codec&) = delete;
  virtual ~Codec() = default;

  const Encoding& encoding() const { return encoding_; }
  StorageFormat format() const { return format_; }

  // Writes the tile's values. The tile begins at a multiple of the encoding's column step, and ends at one or with the
  // row. This is all that a codec must supply: the others are built on it.
  virtual void decode(const EncodedRows& tile, const Matrix& values) const = 0;

  // Adds the product with any block to `y`, on the calling thread. No dimension is zero. An output's bits must not
  // depend on how the weight's rows are divided among calls.
  virtual void multiply_add(const ConstMatrix& x, const EncodedRows& weight, Orientation orientation,
                            const Matrix& y) const;

  // A codec may have a faster product for activations that are rounded to 8 bits. It takes all of a block's inputs,
  // which are whole groups of 32, and is otherwise as `multiply_add`, which it is by default. An output's bits must not
  // depend on the other rows of `x`.
  virtual bool has_integer_product() const { return false; }
  virtual IntegerInputs integer_inputs() const { return {}; }
  virtual void add_integer_product(const RoundedMatrix& x, const EncodedRows& weight, const Matrix& y) const;

  // Writes any block's values as rows that lie one after another in `format`. Returns how many were clamped.
  virtual std::uint64_t convert(const EncodedRows& source, void* destination, StorageFormat format, int threads,
                                Overflow overflow) const;

  // Adds the steps that write the rows' values, as `decode` gives them, to a matrix whose rows are each contiguous. By
  // default it returns false, and the host then decodes what it sends to a device.
  virtual bool decode_on_device(DeviceProgram& program, const PlacedRows& rows, const DeviceArray& values) const;

  // Writes one row in this format, and returns how many values were clamped. By default it throws ArgumentError.
  virtual std::uint64_t encode(std::span<const float> row, void* destination, Overflow overflow) const;

 protected:
  // For the formats that StorageFormat names without a codec.
  explicit Codec(StorageFormat format) : encoding_(encoding_of(format)), format_(format) {}

 private:
  Encoding encoding_;
  StorageFormat format_;
};

// Throws ArgumentError if the format has none, as a plain dtype that is narrower than a byte has not.
const Codec& codec_of(StorageFormat format);

// Describes whole rows that lie one after another in a format of one plane.
EncodedRows encoded_rows(const void* data, StorageFormat format, std::int64_t rows, std::int64_t columns);

// Adds the product with the weight whose rows are those of `parts`, in order. That takes one parallel region,
// or one for each part if large [in, out] parts are faster that way. The caller has checked the shapes. The bits of the
// result depend neither on `threads` nor on where the parts end.
void multiply_add(const ConstMatrix& x, std::span<const EncodedRows> parts, Orientation orientation, const Matrix& y,
                  int threads);

}  // namespace headrace
