#include "convolutions.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "cell.h"
#include "headrace/internal/tiles.h"
#include "tiles.h"

namespace headrace::libtorch {
namespace {

using Arguments = c10::ArrayRef<c10::IValue>;
using internal::ConvolutionBlock;

at::Tensor channels_of(const at::Tensor& tensor, std::pair<std::int64_t, std::int64_t> range) {
  return tensor.slice(1, range.first, range.second);
}

at::Tensor block_of(const at::Tensor& weight, const ConvolutionBlock& block) {
  return channels_of(weight.slice(0, block.weight[0].first, block.weight[0].second), block.weight[1]);
}

// Zeros like `part` but for the number of channels, in at least 32 bits.
at::Tensor sums_for(const at::Tensor& part, std::int64_t channels) {
  Shape shape = part.sizes().vec();
  shape[1] = channels;
  return at::zeros(shape, part.options().dtype(c10::promoteTypes(part.scalar_type(), at::kFloat)));
}

// The arguments are the input, the weight, the bias, five of geometry, and the groups.
at::Tensor forward(const c10::OperatorHandle& op, Arguments in, const at::Tensor& weight,
                   const std::vector<ConvolutionBlock>& blocks) {
  const at::Tensor x = values_of(in[0].toTensor());
  at::Tensor y;
  for (const ConvolutionBlock& block : blocks) {
    torch::jit::Stack own = in.vec();
    own[0] = channels_of(x, block.inputs), own[1] = values_of(block_of(weight, block));
    own[2] = c10::IValue(), own[8] = block.groups;
    op.callBoxed(own);
    if (!y.defined()) y = sums_for(own[0].toTensor(), blocks.back().outputs.second);
    channels_of(y, block.outputs) += own[0].toTensor();
  }
  if (in[2].isTensor() && in[2].toTensor().defined()) y.movedim(1, -1) += values_of(in[2].toTensor());
  return y.to(x.scalar_type());
}

// The output's gradient comes before the same arguments, and after them which gradients are wanted.
std::vector<at::Tensor> backward(const c10::OperatorHandle& op, Arguments in, const at::Tensor& weight,
                                 const std::vector<ConvolutionBlock>& blocks) {
  const at::Tensor gradient = values_of(in[0].toTensor());
  const at::Tensor x = values_of(in[1].toTensor());
  const c10::List<bool> wanted = in[10].toBoolList();
  at::Tensor of_x = wanted[0] ? sums_for(x, x.size(1)) : at::Tensor();
  const at::Tensor of_weight = wanted[1] ? at::empty(weight.sizes(), x.options()) : at::Tensor();
  for (const ConvolutionBlock& block : blocks) {
    torch::jit::Stack own = in.vec();
    own[0] = channels_of(gradient, block.outputs), own[1] = channels_of(x, block.inputs);
    own[2] = values_of(block_of(weight, block)), own[3] = c10::IValue();
    own[9] = block.groups, own[10] = c10::List<bool>({wanted.get(0), wanted.get(1), false});
    op.callBoxed(own);
    if (of_x.defined()) channels_of(of_x, block.inputs) += own[0].toTensor();
    if (of_weight.defined()) block_of(of_weight, block).copy_(own[1].toTensor());
  }
  const at::Tensor of_bias = wanted[2] ? gradient.transpose(0, 1).flatten(1).sum(1) : at::Tensor();
  return {of_x.defined() ? of_x.to(x.scalar_type()) : of_x, of_weight, of_bias};
}

}  // namespace

std::vector<at::Tensor> convolve_in_blocks(const c10::OperatorHandle& op, Arguments arguments) {
  const bool is_backward = op.schema().name() == "aten::convolution_backward";
  if ((!is_backward && op.schema().name() != "aten::convolution") || !op.schema().overload_name().empty()) return {};
  const Arguments shared = arguments.slice(is_backward ? 1 : 0);
  const at::Tensor& x = shared[0].toTensor();
  const at::Tensor& weight = shared[1].toTensor();
  const std::int64_t most_values = tile_values(weight);
  if (most_values == 0 || x.layout() != at::kStrided) return {};
  const auto blocks = internal::convolution_blocks(x.sizes().vec(), weight.sizes().vec(), shared[6].toBool(),
                                                   shared[8].toInt(), most_values);
  if (blocks.empty()) return {};
  Snapshot snapshot(nullptr);
  if (is_backward) return backward(op, arguments, snapshot.of(weight), blocks);
  return {forward(op, arguments, snapshot.of(weight), blocks)};
}

}  // namespace headrace::libtorch
