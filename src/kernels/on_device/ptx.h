// The body of a kernel in PTX, NVIDIA's portable assembly language, and arithmetic on indices that keeps it short.
// Nothing here is thread-safe.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <string>
#include <string_view>
#include <utility>

namespace headrace::on_device {

// Instructions that run one after another. Each gives a new register, and is written only once.
class Ptx {
 public:
  // The letter with which a register's name begins.
  enum class Kind : char { kPredicate = 'p', kBits16 = 'h', kBits32 = 'r', kBits64 = 'd' };

  // Returns the register that holds the result.
  std::string add(std::string_view instruction, std::initializer_list<std::string_view> operands,
                  Kind kind = Kind::kBits32);
  std::string number(std::uint64_t bits, Kind kind = Kind::kBits32);
  // For a line that gives no result.
  void add_line(std::string_view line);

  std::size_t instruction_count() const { return results_.size(); }
  // With the declarations of its registers.
  std::string text() const;

 private:
  std::map<std::string, std::string> results_;  // By the instruction and its operands.
  std::string lines_;
};

// A constant plus multiples of registers, each of which has a known limit. Dividing such a sum seldom takes an
// instruction, so a value's place can be followed through any number of views.
class Index {
 public:
  Index(std::int64_t constant = 0) : constant_(constant) {}
  // The register holds a number from 0 to `most`.
  Index(const std::string& name, std::int64_t most);

  std::int64_t least() const { return constant_; }
  std::int64_t most() const;

  Index operator+(const Index& other) const;
  // The factor is positive.
  Index operator*(std::int64_t factor) const;
  // The next two are for an index that is never negative, and is below 2^31.
  // The quotient and the remainder.
  std::pair<Index, Index> divided(Ptx& ptx, std::int64_t divisor) const;
  std::string in_register(Ptx& ptx) const;

 private:
  struct Term {
    std::int64_t factor = 0;
    std::int64_t most = 0;
  };

  // The terms that are multiples of `unit`, divided by it, and the others.
  std::pair<Index, Index> in_units_of(std::int64_t unit) const;

  std::map<std::string, Term> terms_;  // By their registers.
  std::int64_t constant_ = 0;
};

}  // namespace headrace::on_device
