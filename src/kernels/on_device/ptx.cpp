#include "kernels/on_device/ptx.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

namespace headrace::on_device {

std::string Ptx::add(std::string_view instruction, std::initializer_list<std::string_view> operands, Kind kind) {
  const std::string listed = fmt::format("{}", fmt::join(operands, ", "));
  const auto [entry, is_new] = results_.try_emplace(fmt::format("{} {}", instruction, listed),
                                                    fmt::format("%{}{}", static_cast<char>(kind), results_.size()));
  if (is_new) add_line(fmt::format("{} {}, {}", instruction, entry->second, listed));
  return entry->second;
}

std::string Ptx::number(std::uint64_t bits, Kind kind) {
  if (kind == Kind::kBits64) return add("mov.b64", {fmt::format("{:#x}", bits)}, kind);
  return add("mov.b32", {fmt::format("{:#x}", static_cast<std::uint32_t>(bits))});
}

void Ptx::add_line(std::string_view line) { lines_ += fmt::format("  {};\n", line); }

std::string Ptx::text() const {
  return fmt::format("  .reg .pred %p<{0}>;\n  .reg .b16 %h<{0}>;\n  .reg .b32 %r<{0}>;\n  .reg .b64 %d<{0}>;\n{1}",
                     results_.size(), lines_);
}

Index::Index(const std::string& name, std::int64_t most) {
  if (most > 0) terms_[name] = {1, most};
}

std::int64_t Index::most() const {
  std::int64_t most = constant_;
  for (const auto& [name, term] : terms_) most += term.factor * term.most;
  return most;
}

Index Index::operator+(const Index& other) const {
  Index sum = *this;
  sum.constant_ += other.constant_;
  for (const auto& [name, term] : other.terms_) {
    Term& own = sum.terms_[name];
    own = {own.factor + term.factor, term.most};
  }
  return sum;
}

Index Index::operator*(std::int64_t factor) const {
  Index product = *this;
  product.constant_ *= factor;
  for (auto& [name, term] : product.terms_) term.factor *= factor;
  return product;
}

std::pair<Index, Index> Index::in_units_of(std::int64_t unit) const {
  std::pair<Index, Index> parts{constant_ / unit, constant_ % unit};
  for (const auto& [name, term] : terms_) {
    if (term.factor % unit == 0) {
      parts.first.terms_[name] = {term.factor / unit, term.most};
    } else {
      parts.second.terms_[name] = term;
    }
  }
  return parts;
}

std::pair<Index, Index> Index::divided(Ptx& ptx, std::int64_t divisor) const {
  const auto [whole, rest] = in_units_of(divisor);
  if (rest.most() < divisor) return {whole, rest};
  // What stays below a factor of the divisor cannot change the quotient. Neighbouring values then share the division.
  std::int64_t unit = 1;
  for (const auto& [name, term] : rest.terms_) {
    const std::int64_t common = std::gcd(term.factor, divisor);
    if (rest.in_units_of(common).second.most() < common) unit = std::max(unit, common);
  }
  const auto [units, below] = rest.in_units_of(unit);
  const std::string dividend = units.in_register(ptx);
  const std::int64_t by = divisor / unit;
  const Index quotient(ptx.add("div.u32", {dividend, std::to_string(by)}), units.most() / by);
  const Index remainder(ptx.add("rem.u32", {dividend, std::to_string(by)}), by - 1);
  return {whole + quotient, remainder * unit + below};
}

std::string Index::in_register(Ptx& ptx) const {
  std::string sum = ptx.number(0);
  for (const auto& [name, term] : terms_) sum = ptx.add("mad.lo.u32", {name, std::to_string(term.factor), sum});
  return constant_ == 0 ? sum : ptx.add("add.s32", {sum, std::to_string(constant_)});
}

}  // namespace headrace::on_device
