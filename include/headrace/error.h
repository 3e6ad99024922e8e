// Everything the engine throws. Each message gives the cause and the remedy.
#pragma once

#include <stdexcept>

namespace headrace {

class HeadraceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A file is missing, broken, changed while in use, or cannot be read or written.
class CheckpointError : public HeadraceError {
 public:
  using HeadraceError::HeadraceError;
};

// The work does not fit in the budget. The message names the weight and the smallest budget that would do.
class BudgetError : public HeadraceError {
 public:
  using HeadraceError::HeadraceError;
};

// The caller passed a value that makes no sense. In Python it is also a ValueError.
class ArgumentError : public HeadraceError {
 public:
  using HeadraceError::HeadraceError;
};

// A row number lies outside its table. In Python it is also an IndexError.
class RangeError : public HeadraceError {
 public:
  using HeadraceError::HeadraceError;
};

}  // namespace headrace
