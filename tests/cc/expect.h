// Assertions on absl::Status and absl::StatusOr.
#pragma once

#include <string>

#include "core/status.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace paramd::test {

inline absl::Status StatusOf(const absl::Status& status) { return status; }

template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// Whether `result` has `code`, and a message that contains `text`.
template <typename Result>
testing::AssertionResult Fails(const Result& result, absl::StatusCode code,
                               const std::string& text) {
  const absl::Status status = StatusOf(result);
  if (status.code() == code && std::string(status.message()).find(text) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "got " << status << ", not " << code << " with: " << text;
}

}  // namespace paramd::test

#define EXPECT_OK(result) EXPECT_EQ(::paramd::test::StatusOf(result), absl::OkStatus())
#define ASSERT_OK(result) ASSERT_EQ(::paramd::test::StatusOf(result), absl::OkStatus())
