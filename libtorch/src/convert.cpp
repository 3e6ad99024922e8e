#include "convert.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/mm.h>

#include "headrace/error.h"
#include "headrace/internal/blas.h"
#include "headrace/internal/messages.h"
#include "headrace/model.h"
#include "headrace/text.h"

namespace headrace::libtorch {
namespace {

constexpr std::pair<DType, at::ScalarType> kDTypes[] = {{DType::kF32, at::kFloat},
                                                        {DType::kBF16, at::kBFloat16},
                                                        {DType::kF16, at::kHalf},
                                                        {DType::kF64, at::kDouble},
                                                        {DType::kI64, at::kLong},
                                                        {DType::kI32, at::kInt},
                                                        {DType::kI16, at::kShort},
                                                        {DType::kI8, at::kChar},
                                                        {DType::kU64, at::kUInt64},
                                                        {DType::kU32, at::kUInt32},
                                                        {DType::kU16, at::kUInt16},
                                                        {DType::kU8, at::kByte},
                                                        {DType::kBool, at::kBool},
                                                        {DType::kC64, at::kComplexFloat},
                                                        {DType::kF8E4M3, at::kFloat8_e4m3fn},
                                                        {DType::kF8E5M2, at::kFloat8_e5m2},
                                                        {DType::kF8E4M3Fnuz, at::kFloat8_e4m3fnuz},
                                                        {DType::kF8E5M2Fnuz, at::kFloat8_e5m2fnuz},
                                                        {DType::kF8E8M0, at::kFloat8_e8m0fnu}};

class TorchGemm final : public internal::Blas {
 public:
  bool is_faster_in(DType dtype) override {
    const bool has_onednn = at::hasMKLDNN() && at::globalContext().userEnabledMkldnn();
    return internal::torch_blas_is_faster_in(dtype) && (dtype != DType::kBF16 || has_onednn);
  }

  void multiply_add(const ConstMatrix& x, const ConstMatrix& weight, Orientation orientation,
                    const Matrix& y) override {
    wrap(y).addmm_(wrap(x), oriented(wrap(weight), orientation));
  }

  void multiply(const internal::ConstBfloat16Matrix& x, const internal::ConstBfloat16Matrix& weight,
                Orientation orientation, const std::uint16_t* bias, const internal::Bfloat16Matrix& y) override {
    at::Tensor outputs = wrap(y);
    const at::Tensor matrix = oriented(wrap(weight), orientation);
    if (bias == nullptr) {
      at::mm_out(outputs, wrap(x), matrix);
    } else {
      at::addmm_out(outputs, wrap(internal::ConstBfloat16Matrix{bias, 1, y.columns, 0}), wrap(x), matrix);
    }
  }

 private:
  static at::Tensor oriented(const at::Tensor& weight, Orientation orientation) {
    return orientation == Orientation::kOutIn ? weight.t() : weight;
  }

  template <typename Element>
  static at::Tensor wrap(const BasicMatrix<Element>& matrix) {
    return at::from_blob(const_cast<std::remove_const_t<Element>*>(matrix.data), {matrix.rows, matrix.columns},
                         {matrix.row_stride, 1}, std::is_floating_point_v<Element> ? at::kFloat : at::kBFloat16);
  }
};

}  // namespace

DType engine_dtype(at::ScalarType dtype) {
  for (const auto& [ours, theirs] : kDTypes) {
    if (theirs == dtype) return ours;
  }
  throw ArgumentError(c10::str(dtype, " has no safetensors type. Convert the tensor to another dtype first."));
}

at::ScalarType torch_dtype(DType dtype) {
  for (const auto& [ours, theirs] : kDTypes) {
    if (ours == dtype) return theirs;
  }
  throw ArgumentError(
      c10::str("The LibTorch adapter has no ", dtype_name(dtype), " type. Use weights of another dtype."));
}

std::optional<DType> storage_argument(std::optional<at::ScalarType> dtype) {
  if (!dtype) return std::nullopt;
  if (dtype == at::ScalarType::Int4) return DType::kInt4;
  check_storage_dtype(engine_dtype(*dtype));
  return engine_dtype(*dtype);
}

Execution execution() {
  static TorchGemm gemm;
  return {at::get_num_threads(), &gemm};
}

std::span<std::byte> bytes_of(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

at::Tensor tensor_on(std::span<std::byte> bytes, at::ScalarType dtype, std::shared_ptr<const void> owner) {
  const auto count = static_cast<std::int64_t>(bytes.size() / c10::elementSize(dtype));
  return at::from_blob(bytes.data(), {count}, [owner = std::move(owner)](void*) {}, dtype, at::kCPU);
}

Weight weight_of(const at::Tensor& tensor) {
  const auto values = std::make_shared<at::Tensor>(tensor.detach().cpu().resolve_conj().resolve_neg().contiguous());
  return standalone_weight(tensor.sizes().vec(), {engine_dtype(tensor.scalar_type())},
                           {memory_extent(bytes_of(*values), values)});
}

at::Tensor read(const Weight& weight, std::int64_t first, std::int64_t count, at::ScalarType dtype) {
  const StorageFormat format = weight.layout().format;
  const at::Tensor values =
      at::empty({count}, can_cast(format.dtype, engine_dtype(dtype)) ? dtype : exact_dtype(format));
  if (count > 0) weight.read(first, count, values.data_ptr(), engine_dtype(values.scalar_type()), execution());
  return values.scalar_type() == dtype ? values : values.to(dtype);
}

void warn_of_clamping(const std::string& name, std::uint64_t count, DType dtype) {
  if (count == 0) return;
  TORCH_WARN(describe_clamping(name, count, dtype));
}

std::string describe(const std::exception& error) {
  const std::string_view text = error.what();
  return printable(text.substr(0, std::min<std::size_t>(text.find('\n'), 400)));
}

}  // namespace headrace::libtorch
