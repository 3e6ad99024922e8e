#pragma once

#include <gtest/gtest.h>

#include <initializer_list>
#include <string>
#include <string_view>

namespace headrace::testing {

// Succeeds if `action` throws an `Error` whose message holds every one of `phrases`.
template <typename Error, typename Action>
::testing::AssertionResult throws(Action action, std::initializer_list<std::string_view> phrases) {
  try {
    action();
  } catch (const Error& error) {
    for (const std::string_view phrase : phrases) {
      if (std::string_view(error.what()).find(phrase) == std::string_view::npos) {
        return ::testing::AssertionFailure() << "no \"" << phrase << "\" in: " << error.what();
      }
    }
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace headrace::testing
