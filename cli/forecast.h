// The part of `headrace plan` that says what a model would need on this machine, and how fast it would be.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "headrace/internal/estimate.h"
#include "model_files.h"

namespace headrace::cli {

// None unless the files are those of a language model.
std::optional<internal::ModelShape> shape_of(const ModelFiles& files);

struct ForecastOptions {
  std::int64_t context_tokens = 0;  // Zero for the default.
  DType dtype = DType::kF32;
  IoMode io = IoMode::kAuto;
  bool is_exact = false;
};

class Forecast {
 public:
  // Times the machine if there is a `shape`, which only a language model has.
  Forecast(ModelFiles& files, const std::optional<internal::ModelShape>& shape,
           const std::vector<WeightLayout>& weights, std::uint64_t budget_bytes, const ForecastOptions& options);

  std::string as_text() const;
  // Each member has a comma after it.
  std::string json_members() const;

 private:
  struct Speeds {
    internal::Estimate at_start;
    internal::Estimate at_context;
    std::vector<internal::Advice> advice;
    std::optional<double> disk_bytes_per_second;
  };

  void check_cache(std::uint64_t token_bytes, std::uint64_t budget_bytes);

  std::optional<ModelFiles::Download> download_;
  std::uint64_t free_disk_bytes_ = 0;
  std::optional<internal::ModelShape> shape_;
  std::int64_t context_tokens_ = 0;
  std::uint64_t cache_bytes_ = 0;
  std::optional<Speeds> speeds_;
  std::vector<std::string> warnings_;
};

}  // namespace headrace::cli
