#include "headrace/text.h"

#include "headrace/dtype.h"
#include "headrace/error.h"
#include "support/errors.h"

namespace headrace {
namespace {

using testing::throws;

TEST(Size, IsReadAsPeopleWriteIt) {
  EXPECT_EQ(parse_size("1048576"), 1048576U);
  EXPECT_EQ(parse_size("200MB"), 200'000'000U);
  EXPECT_EQ(parse_size("200mb"), 200'000'000U);
  EXPECT_EQ(parse_size("200Mb"), 200'000'000U);
  EXPECT_EQ(parse_size(" 1.5 GiB\n"), 1'610'612'736U);
  EXPECT_EQ(parse_size("4.35KB"), 4350U);
  EXPECT_EQ(parse_size("2TB"), 2'000'000'000'000U);
  EXPECT_EQ(parse_size("8G"), 8'000'000'000U);
  EXPECT_EQ(parse_size("2e9"), 2'000'000'000U);
  EXPECT_EQ(parse_size("0KB"), 0U);
  EXPECT_EQ(parse_size("12.5 %", 800), 100U);
}

TEST(Size, ThatIsUnreadableIsRefusedWithAnExample) {
  for (const char* text : {"", "lots", "-5MB", "12 parsecs", "1,5GB", "nan", "inf", "1e30", "5MB extra", "50%"}) {
    EXPECT_TRUE(throws<ArgumentError>([&] { parse_size(text); }, {text, "200MB"}));
  }
}

TEST(Size, IsShownWithThreeDigits) {
  EXPECT_EQ(format_size(999), "999 B");
  EXPECT_EQ(format_size(1000), "1.00 KB");
  EXPECT_EQ(format_size(999'600), "1.00 MB");
  EXPECT_EQ(format_size(67'108'864), "67.1 MB");
  EXPECT_EQ(format_size(498'113'536), "498 MB");
  EXPECT_EQ(format_size(UINT64_MAX), "18.4 EB");
  EXPECT_EQ(format_count(498'113'536), "498,113,536");
  EXPECT_EQ(format_count(100), "100");
}

TEST(Size, RoundedUpIsNeverTooSmall) {
  for (std::uint64_t bytes = 1; bytes < (1ULL << 42); bytes += bytes / 7 + 1) {
    const std::uint64_t read_back = parse_size(format_size_rounded_up(bytes));
    EXPECT_GE(read_back, bytes);
    EXPECT_LE(read_back, bytes + bytes / 100);
  }
}

TEST(Printable, EscapesOnlyWhatDrivesTheTerminal) {
  EXPECT_EQ(printable("caf\xc3\xa9.\xf0\x9f\x8c\x8a"), "caf\xc3\xa9.\xf0\x9f\x8c\x8a");
  EXPECT_EQ(printable("a\x1b[2J\n"), "a\\x1b[2J\\x0a");
  EXPECT_EQ(printable("\xc2\x9b"), "\\u009b");
  EXPECT_EQ(printable(std::string{'\xe2', '\x80', '\xae'}), "\\u202e");
  EXPECT_EQ(printable("\xff\xc0\x80\xe2\x80"), "\\xff\\xc0\\x80\\xe2\\x80");
}

TEST(DTypes, AreReadByEveryName) {
  for (int i = 0; i < kDTypeCount; ++i) {
    const auto dtype = static_cast<DType>(i);
    EXPECT_EQ(parse_dtype(dtype_name(dtype)), dtype);
    EXPECT_EQ(dtype_from_header_name(header_name(dtype)), dtype);
  }
  EXPECT_EQ(parse_dtype("torch.bfloat16"), DType::kBF16);
  EXPECT_EQ(parse_dtype("FP8"), DType::kF8E4M3);
  EXPECT_TRUE(throws<ArgumentError>([] { parse_dtype("q4"); }, {"q4", "bfloat16"}));
}

TEST(Shapes, HaveRowsThatSuitTheirKind) {
  EXPECT_EQ(row_length({}), 1);
  EXPECT_EQ(row_length({768}), 1);
  EXPECT_EQ(row_length({10, 3}), 3);
  EXPECT_EQ(row_length({64, 32, 3, 3}), 288);
  EXPECT_EQ(row_length({8, 512, 256}), 256);
  EXPECT_EQ(element_count({1LL << 62, 1LL << 62, 0}), 0);
  EXPECT_THROW(element_count({1LL << 62, 4}), ArgumentError);
}

}  // namespace
}  // namespace headrace
