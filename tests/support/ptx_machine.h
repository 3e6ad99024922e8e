// Runs the few PTX instructions that fused kernels use, as NVIDIA's manual for the language defines them.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>
#include <map>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "headrace/kernels.h"

namespace headrace::testing {

class PtxMachine {
 public:
  explicit PtxMachine(const std::string& text) {
    std::istringstream lines(text);
    for (std::string line; std::getline(lines, line);) {
      std::ranges::replace_if(line, [](char c) { return std::strchr(",;[]{}()+=", c) != nullptr; }, ' ');
      std::istringstream stream(line);
      const std::vector<std::string> words{std::istream_iterator<std::string>(stream), {}};
      if (!words.empty()) parse(words);
    }
  }

  // The parameters are addresses in `memory`, outside which only the kernel's own tables may be touched.
  void run(unsigned blocks, unsigned threads, std::span<const std::uint64_t> parameters,
           std::span<const std::span<std::byte>> memory) {
    ranges_.assign(memory.begin(), memory.end());
    for (auto& [name, table] : tables_) values_[slot(name)] = address_of(ranges_.emplace_back(table));
    for (std::size_t at = 0; at < parameters_.size(); ++at) values_[parameters_[at]] = parameters[at];
    for (unsigned number = 0; number < blocks * threads; ++number) {
      values_[slot("%ctaid.x")] = number / threads;
      values_[slot("%tid.x")] = number % threads;
      has_returned_ = false;
      for (auto each = instructions_.begin(); each != instructions_.end() && !has_returned_; ++each) (*each)();
    }
  }

  std::size_t parameter_count() const { return parameters_.size(); }
  static std::uint64_t address_of(std::span<std::byte> bytes) { return reinterpret_cast<std::uint64_t>(bytes.data()); }

 private:
  using Bits = std::uint64_t;
  using Operation = Bits (*)(Bits, Bits, Bits);

  static std::uint32_t u32(Bits a) { return static_cast<std::uint32_t>(a); }
  static std::int32_t s32(Bits a) { return static_cast<std::int32_t>(a); }
  static float f32(Bits a) { return std::bit_cast<float>(u32(a)); }
  static Bits bits(float a) { return std::bit_cast<std::uint32_t>(a); }
  static Bits converted(Bits a, DType from, DType to) {
    Bits result = 0;
    convert_rows(stored_rows(&a, {from}, 1, 1), &result, {to}, 1);
    return result;
  }

  static Operation operation(const std::string& name) {
#define HEADRACE_IS(result) [](Bits a, [[maybe_unused]] Bits b, [[maybe_unused]] Bits c) -> Bits { return result; }
    static const std::map<std::string, Operation> kAll{
        {"mov.b32", HEADRACE_IS(a)},
        {"mov.u32", HEADRACE_IS(a)},
        {"mov.u64", HEADRACE_IS(a)},
        {"mov.b64", HEADRACE_IS(a | b << 32)},
        {"ld.param.u64", HEADRACE_IS(a)},
        {"cvta.to.global.u64", HEADRACE_IS(a)},
        {"add.s32", HEADRACE_IS(a + b)},
        {"mad.lo.u32", HEADRACE_IS(a * b + c)},
        {"mad.lo.s32", HEADRACE_IS(a * b + c)},
        {"mad.wide.u32", HEADRACE_IS(a * b + c)},
        {"div.u32", HEADRACE_IS(a / b)},
        {"rem.u32", HEADRACE_IS(a % b)},
        {"min.u32", HEADRACE_IS(std::min(a, b))},
        {"min.s32", HEADRACE_IS(std::min(s32(a), s32(b)))},
        {"max.s32", HEADRACE_IS(std::max(s32(a), s32(b)))},
        {"and.b32", HEADRACE_IS(a & b)},
        {"and.pred", HEADRACE_IS(a & b)},
        {"or.b32", HEADRACE_IS(a | b)},
        {"shl.b32", HEADRACE_IS(a << b)},
        {"shr.u32", HEADRACE_IS(a >> b)},
        {"shr.u64", HEADRACE_IS(a >> b)},
        {"shr.s32", HEADRACE_IS(s32(a) >> b)},
        {"shr.s64", HEADRACE_IS(static_cast<std::int64_t>(a) >> b)},
        {"setp.eq.u32", HEADRACE_IS(a == b)},
        {"setp.lt.u32", HEADRACE_IS(a < b)},
        {"setp.ge.u32", HEADRACE_IS(a >= b)},
        {"selp.b32", HEADRACE_IS(c != 0 ? a : b)},
        {"selp.b64", HEADRACE_IS(c != 0 ? a : b)},
        {"cvt.s32.s8", HEADRACE_IS(static_cast<std::int8_t>(a))},
        {"cvt.u32.u16", HEADRACE_IS(a)},
        {"cvt.u32.u64", HEADRACE_IS(a)},
        {"cvt.rn.f32.s32", HEADRACE_IS(bits(static_cast<float>(s32(a))))},
        {"cvt.f32.f16", HEADRACE_IS(converted(a, DType::kF16, DType::kF32))},
        {"cvt.rn.f16.f32", HEADRACE_IS(converted(a, DType::kF32, DType::kF16))},
        {"cvt.rn.bf16.f32", HEADRACE_IS(converted(a, DType::kF32, DType::kBF16))},
        {"mul.rn.f32", HEADRACE_IS(bits(f32(a) * f32(b)))},
        {"div.rn.f32", HEADRACE_IS(bits(f32(a) / f32(b)))},
        {"fma.rn.f32", HEADRACE_IS(bits(std::fma(f32(a), f32(b), f32(c))))},
    };
#undef HEADRACE_IS
    return kAll.at(name);
  }

  // Registers, names and literals each have a place among the values.
  std::size_t slot(const std::string& word) {
    const auto [entry, is_new] = slots_.try_emplace(word, values_.size());
    if (is_new) {
      const bool is_literal = word[0] == '-' || std::isdigit(word[0]) != 0;
      values_.push_back(word.starts_with("0f") ? std::stoull(word.substr(2), nullptr, 16)
                        : is_literal           ? std::stoull(word, nullptr, 0)
                                               : 0);
    }
    return entry->second;
  }

  std::byte* checked(Bits address, std::size_t bytes) {
    for (const std::span<std::byte> range : ranges_) {
      const Bits offset = address - address_of(range);
      if (offset < range.size() && offset + bytes <= range.size() && address % bytes == 0) return &range[offset];
    }
    throw std::out_of_range("An access is out of range, or is not aligned.");
  }

  void parse(const std::vector<std::string>& words) {
    const std::string& name = words[0];
    if (name == ".global") {
      for (std::size_t at = 6; at < words.size(); ++at) tables_[words[4]].push_back(std::byte(std::stoi(words[at])));
    } else if (name == ".visible") {
      for (std::size_t at = 5; at < words.size(); at += 3) parameters_.push_back(slot(words[at]));
    } else if (name[0] == '@') {
      instructions_.emplace_back([this, guard = slot(name.substr(1))] { has_returned_ = values_[guard] != 0; });
    } else if (name[0] != '.') {
      parse_instruction(words);
    }
  }

  void parse_instruction(const std::vector<std::string>& words) {
    const std::string& name = words[0];
    std::vector<std::size_t> at;
    std::transform(words.begin() + 1, words.end(), std::back_inserter(at), [&](auto& word) { return slot(word); });
    if (name.starts_with("ld.global") || name.starts_with("st.global")) {
      const std::size_t bytes = std::stoul(name.substr(name.rfind('.') + 2)) / 8;
      instructions_.emplace_back([this, at, bytes, loads = name[0] == 'l'] {
        if (loads)
          return void(std::memcpy(&(values_[at[0]] = 0), checked(values_[at[1]] + values_[at[2]], bytes), bytes));
        std::byte* const target = checked(values_[at[0]] + values_[at[1]], bytes * (at.size() - 2));
        for (std::size_t i = 2; i < at.size(); ++i) std::memcpy(target + (i - 2) * bytes, &values_[at[i]], bytes);
      });
      return;
    }
    at.resize(4, slot("0"));
    const Bits mask = words[1].starts_with("%d") ? ~Bits{0} : 0xFFFF'FFFF;
    instructions_.emplace_back([this, at, mask, apply = operation(name)] {
      values_[at[0]] = apply(values_[at[1]], values_[at[2]], values_[at[3]]) & mask;
    });
  }

  std::map<std::string, std::size_t> slots_;
  std::vector<Bits> values_;
  std::vector<std::size_t> parameters_;
  std::map<std::string, std::vector<std::byte>> tables_;
  std::vector<std::function<void()>> instructions_;
  std::vector<std::span<std::byte>> ranges_;
  bool has_returned_ = false;
};

}  // namespace headrace::testing
