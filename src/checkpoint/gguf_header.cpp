#include "checkpoint/gguf_header.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstring>
#include <unordered_set>
#include <utility>

#include "base/arithmetic.h"
#include "checkpoint/header.h"
#include "headrace/error.h"
#include "headrace/text.h"

namespace headrace {
namespace {

constexpr std::pair<std::uint32_t, DType> kPlainTypes[] = {
    {0, DType::kF32}, {1, DType::kF16},  {30, DType::kBF16}, {28, DType::kF64},
    {24, DType::kI8}, {25, DType::kI16}, {26, DType::kI32},  {27, DType::kI64},
};

constexpr std::pair<std::uint32_t, std::string_view> kRefusedTypes[] = {
    {9, "Q8_1"},   {15, "Q8_K"},  {16, "IQ2_XXS"}, {17, "IQ2_XS"},   {18, "IQ3_XXS"},  {19, "IQ1_S"},
    {21, "IQ3_S"}, {22, "IQ2_S"}, {29, "IQ1_M"},   {31, "Q4_0_4_4"}, {32, "Q4_0_4_8"}, {33, "Q4_0_8_8"},
    {34, "TQ1_0"}, {35, "TQ2_0"}, {40, "NVFP4"},   {41, "Q1_0"},     {42, "Q2_0"},     {43, "F8_E4M3"},
};

enum ValueType : std::uint8_t { kU8, kI8, kU16, kI16, kU32, kI32, kF32, kBool, kString, kArray, kU64, kI64, kF64 };

// The number that was written, such as 1e-5, and not its nearest float's many digits.
double as_written(float value) {
  const std::string text = fmt::format("{}", value);
  double wide = value;
  std::from_chars(text.data(), text.data() + text.size(), wide);
  return wide;
}

class Parser {
 public:
  Parser(const FileStart& start, std::uint64_t file_bytes, std::string_view label)
      : start_(start), file_bytes_(file_bytes), label_(label) {}

  GgufHeader parse() {
    check_magic_and_version();
    const std::uint64_t tensors = count(kMostGgufTensors, "tensors");
    const std::uint64_t keys = count(kMostGgufKeys, "metadata entries");
    GgufHeader header;
    for (std::uint64_t i = 0; i < keys; ++i) {
      const auto [entry, is_new] = header.metadata.try_emplace(name());
      if (!is_new) refuse(fmt::format("two metadata entries have the key {}", in_quotes(entry->first)));
      entry->second = value(entry->first);
    }
    for (std::uint64_t i = 0; i < tensors; ++i) header.tensors.push_back(tensor());
    place(header.tensors, alignment(header.metadata));
    return header;
  }

 private:
  [[noreturn]] void refuse(std::string_view cause) const {
    throw CheckpointError(fmt::format("{} has a broken header: {}. Download it again.", label_, cause));
  }

  std::string_view take(std::uint64_t bytes) {
    if (bytes > kLargestGgufHeaderBytes - at_) {
      refuse(fmt::format("it claims to be longer than the limit of {}", format_size(kLargestGgufHeaderBytes)));
    }
    if (bytes > file_bytes_ - at_) {
      throw CheckpointError(
          fmt::format("{} is truncated: it ends inside its header, after {} bytes. Download it again.", label_,
                      format_count(file_bytes_)));
    }
    if (at_ + bytes > known_.size()) known_ = start_(at_ + bytes);
    return known_.substr(std::exchange(at_, at_ + bytes), bytes);
  }

  template <typename Number>
  Number number() {
    Number result;
    std::memcpy(&result, take(sizeof result).data(), sizeof result);
    return result;
  }

  std::uint64_t count(std::uint64_t most, std::string_view what) {
    const auto found = number<std::uint64_t>();
    if (found <= most) return found;
    refuse(fmt::format("it claims {} {}, and the limit is {}", format_count(found), what, format_count(most)));
  }

  std::string text() { return std::string(take(number<std::uint64_t>())); }

  std::string name() {
    std::string found = text();
    if (printable(found) != found) refuse(fmt::format("the name {} is not plain text", in_quotes(found)));
    return found;
  }

  void check_magic_and_version() {
    const std::string_view first = start_(std::min<std::uint64_t>(file_bytes_, 256));
    if (!first.starts_with(kGgufMagic)) {
      refuse_impostor(first, label_);
      throw CheckpointError(
          fmt::format("{} is not a GGUF file: it starts with {}. Download it again, or give it its true extension.",
                      label_, in_quotes(first.substr(0, 8))));
    }
    take(kGgufMagic.size());
    const auto version = number<std::uint32_t>();
    if (version == 2 || version == 3) return;
    if (version != 0 && version % (1U << 24) == 0) {
      throw CheckpointError(fmt::format(
          "{} is a big-endian GGUF file. Download the usual one, or convert it with llama.cpp's gguf-convert-endian.",
          label_));
    }
    throw CheckpointError(fmt::format("{} has GGUF version {}, and headrace reads versions 2 and 3. {}.", label_,
                                      version, version < 2 ? "Download a newer file" : "Upgrade headrace"));
  }

  std::int64_t integer(std::uint32_t type, std::string_view key) {
    switch (type) {
      case kBool:
        return number<std::uint8_t>() != 0 ? 1 : 0;
      case kU8:
        return number<std::uint8_t>();
      case kI8:
        return number<std::int8_t>();
      case kU16:
        return number<std::uint16_t>();
      case kI16:
        return number<std::int16_t>();
      case kU32:
        return number<std::uint32_t>();
      case kI32:
        return number<std::int32_t>();
      case kU64:  // The largest, which only hashes and seeds reach, wrap around.
      case kI64:
        return number<std::int64_t>();
      default:
        refuse(fmt::format("the entry {} has the unknown type {}", in_quotes(key), type));
    }
  }

  GgufValue value(std::string_view key) {
    const auto type = number<std::uint32_t>();
    if (type == kArray) return array(key);
    if (type == kString) return text();
    if (type == kF32) return as_written(number<float>());
    if (type == kF64) return number<double>();
    const std::int64_t found = integer(type, key);
    return type == kBool ? GgufValue(found != 0) : GgufValue(found);
  }

  GgufValue array(std::string_view key) {
    const auto type = number<std::uint32_t>();
    if (type == kArray) refuse(fmt::format("the entry {} is an array of arrays", in_quotes(key)));
    const auto size = number<std::uint64_t>();
    if (size > kMostGgufElements - elements_) {
      refuse(fmt::format("the entry {} claims {} elements, and the limit for all arrays is {}", in_quotes(key),
                         format_count(size), format_count(kMostGgufElements)));
    }
    elements_ += size;
    // It grows as elements are found, so that a false count allocates nothing.
    const auto repeat = [size](const auto& next) {
      std::vector<decltype(next())> elements;
      while (elements.size() < size) elements.push_back(next());
      return elements;
    };
    if (type == kString) return repeat([&] { return text(); });
    if (type == kF32) return repeat([&]() -> double { return number<float>(); });
    if (type == kF64) return repeat([&] { return number<double>(); });
    return repeat([&] { return integer(type, key); });
  }

  [[noreturn]] void refuse_type(std::string_view tensor, std::uint32_t type) const {
    const auto* const known = std::ranges::find(kRefusedTypes, type, [](const auto& entry) { return entry.first; });
    std::vector<std::string_view> names{"F32", "F16", "BF16"};
    for (const BlockLayout& layout : kBlockLayouts) names.push_back(layout.name);
    throw CheckpointError(fmt::format(
        "{} stores {} as {}, which headrace does not read. It reads {}. Download another file of the model, such as "
        "its "
        "Q4_K_M.",
        label_, in_quotes(tensor),
        known == std::end(kRefusedTypes) ? fmt::format("the unknown type {}", type) : std::string(known->second),
        fmt::join(names, ", ")));
  }

  GgufTensor tensor() {
    GgufTensor found{name()};
    const auto rank = number<std::uint32_t>();
    if (rank > kHighestGgufRank) {
      refuse(fmt::format("the tensor {} claims {} dimensions, and the limit is {}", in_quotes(found.name), rank,
                         kHighestGgufRank));
    }
    found.shape.resize(rank);
    for (std::size_t dim = rank; dim-- > 0;) found.shape[dim] = number<std::int64_t>();
    const auto type = number<std::uint32_t>();
    found.offset = number<std::uint64_t>();
    found.blocks = find_block_layout(type);
    const auto* const plain = std::ranges::find(kPlainTypes, type, [](const auto& entry) { return entry.first; });
    if (plain != std::end(kPlainTypes)) {
      found.dtype = plain->second;
    } else if (found.blocks == nullptr) {
      refuse_type(found.name, type);
    }
    const std::optional<std::uint64_t> bytes = tensor_bytes({found.dtype}, found.shape);
    if (!bytes) refuse(fmt::format("the tensor {} cannot be {}", in_quotes(found.name), format_shape(found.shape)));
    found.bytes = *bytes;
    if (found.blocks == nullptr) return found;
    if (rank == 0 || found.shape.back() % found.blocks->values != 0) {
      refuse(fmt::format("the tensor {} is {} of shape {}, whose rows are not whole blocks of {}",
                         in_quotes(found.name), found.blocks->name, format_shape(found.shape), found.blocks->values));
    }
    found.bytes = element_count(found.shape) / found.blocks->values * found.blocks->bytes;
    return found;
  }

  std::uint64_t alignment(const GgufMetadata& metadata) const {
    const auto entry = metadata.find("general.alignment");
    if (entry == metadata.end()) return 32;
    const auto* const bytes = std::get_if<std::int64_t>(&entry->second);
    if (bytes != nullptr && *bytes <= 1 << 30 && *bytes > 0 &&
        std::has_single_bit(static_cast<std::uint64_t>(*bytes))) {
      return *bytes;
    }
    refuse(
        fmt::format("its alignment is {}, which is no power of two up to 2^30", in_quotes(summary_of(entry->second))));
  }

  // Each tensor must begin where the last one's padding ends. A gap would show that a type is not what its number says.
  void place(std::vector<GgufTensor>& tensors, std::uint64_t alignment) const {
    std::ranges::stable_sort(tensors, {}, [](const GgufTensor& each) { return std::pair(each.offset, each.bytes); });
    const std::uint64_t data_start = round_up(at_, alignment);
    std::unordered_set<std::string_view> names;
    std::uint64_t end = 0;
    for (GgufTensor& each : tensors) {
      if (!names.insert(each.name).second) refuse(fmt::format("two tensors have the name {}", in_quotes(each.name)));
      if (each.offset != round_up(end, alignment) || each.offset > std::uint64_t{1} << 62) {
        refuse(fmt::format("the tensor {} is said to begin at byte {} of the data, but those before it end at {}",
                           in_quotes(each.name), format_count(each.offset), format_count(round_up(end, alignment))));
      }
      end = each.offset + each.bytes;
      each.offset += data_start;
    }
    if (tensors.empty() || data_start + end <= file_bytes_) return;
    throw CheckpointError(
        fmt::format("{} is truncated: its header describes {} bytes of data, but {} are there. Download it again.",
                    label_, format_count(end), format_count(minus_or_zero(file_bytes_, data_start))));
  }

  const FileStart& start_;
  std::uint64_t file_bytes_;
  std::string_view label_;
  std::string_view known_;
  std::uint64_t at_ = 0;
  std::uint64_t elements_ = 0;
};

template <typename Scalar>
std::string summarise(const Scalar& value) {
  return fmt::format("{}", value);
}

template <typename Element>
std::string summarise(const std::vector<Element>& array) {
  constexpr std::size_t kMostShown = 16;
  if (array.size() <= kMostShown) return fmt::format("[{}]", fmt::join(array, ", "));
  return fmt::format("[{} {}]", format_count(array.size()), std::is_arithmetic_v<Element> ? "numbers" : "texts");
}

}  // namespace

GgufHeader parse_gguf_header(const FileStart& start, std::uint64_t file_bytes, std::string_view label) {
  return Parser(start, file_bytes, label).parse();
}

std::string summary_of(const GgufValue& value) {
  return std::visit([](const auto& held) { return summarise(held); }, value);
}

}  // namespace headrace
