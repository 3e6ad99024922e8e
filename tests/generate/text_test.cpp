// Choosing tokens, showing their text, and reading prompts.
#include <cmath>
#include <limits>

#include "headrace/error.h"
#include "headrace/internal/prompt_file.h"
#include "headrace/internal/sampling.h"
#include "headrace/internal/text_stream.h"
#include "support/errors.h"

namespace headrace::internal {
namespace {

using namespace std::string_literals;
using testing::throws;

constexpr float kNever = -std::numeric_limits<float>::infinity();

TEST(Sampling, TokensAndPairsOfThemComeAsOftenAsTheSoftmaxSays) {
  const std::vector<double> chances{0.5, 0.01, 0, 0.3, 0.19};
  std::vector<float> scores;
  scores.reserve(chances.size());
  for (const double chance : chances) scores.push_back(static_cast<float>(std::log(chance) + 40));
  constexpr int kDraws = 40'000;
  int counts[5][5] = {};
  for (int seed = 0; seed < kDraws; ++seed) {
    const std::uint64_t key = noise_key(seed, std::vector<Token>{7});
    EXPECT_EQ(guess_tokens(scores, key, 1).front().token, choose_token(scores, key, 1));
    ++counts[choose_token(scores, key, 0)][choose_token(scores, key, 1)];
  }
  double chi_squared = 0;
  for (int i = 0; i < 25; ++i) {
    const double expected = kDraws * chances[i / 5] * chances[i % 5];
    const int count = counts[i / 5][i % 5];
    if (count > 0 || expected > 0) chi_squared += std::pow(count - expected, 2) / expected;
  }
  EXPECT_LT(chi_squared, 37.7);  // One in a thousand, for 15 degrees of freedom.
}

TEST(Sampling, GreedyTakesTheFirstOfATieAndRefusesWhatIsNoNumber) {
  EXPECT_EQ(choose_token(std::vector{kNever, 2.F, 2.F}, std::nullopt, 0), 1);
  EXPECT_NEAR(guess_tokens(std::vector{kNever, 2.F, 2.F}, std::nullopt, 0).at(1).probability, 0.5, 1e-6);
  for (const std::vector<float>& scores : {std::vector{kNever, kNever}, std::vector{1.F, std::nanf("")}}) {
    EXPECT_TRUE(throws<HeadraceError>([&] { choose_token(scores, 1, 0); }, {"No token"}));
    EXPECT_EQ(guess_tokens(scores, 1, 0).at(0).probability, 0);
  }
}

TEST(TextStream, HoldsBackHalfALetterAndTheStartOfAStopString) {
  TextStream stream({"<end>", "\n\n"});
  EXPECT_EQ(stream.update("caf\xEF\xBF\xBD", false), "caf");
  EXPECT_EQ(stream.update("café <e", false), "é ");
  EXPECT_EQ(stream.update("café <em>\n", false), "<em>");
  EXPECT_FALSE(stream.has_stopped());
  EXPECT_EQ(stream.update("café <em>\nx\n\n<end>", false), "\nx");
  EXPECT_TRUE(stream.has_stopped());
  EXPECT_EQ(stream.text(), "café <em>\nx");
  EXPECT_EQ(TextStream({"<end>"}).update("a<en", true), "a<en");
}

std::vector<std::string> listed(const std::string& bytes, std::string_view name) {
  std::vector<std::string> lines;
  for (const PromptLine& line : parse_prompt_file(bytes, name)) {
    lines.push_back(std::to_string(line.number) + " " + line.prompt + line.problem.substr(0, 15));
  }
  return lines;
}
using Lines = std::vector<std::string>;

TEST(PromptFile, LinesOfTextAsAnySystemWritesThem) {
  const Lines wanted{R"(1 "a \"b\"")", R"(3 "{c}")"};
  EXPECT_EQ(listed("a \"b\"\n\n{c}", "p.txt"), wanted);
  EXPECT_EQ(listed("\xEF\xBB\xBF"
                   "a \"b\"\r\n \r\n{c}\r\n",
                   "p.txt"),
            wanted);
  EXPECT_EQ(listed("a \"b\"\r\r{c}\r", "p.txt"), wanted);
  EXPECT_EQ(listed("\xFF\xFEh\0i\0\n\0"s, "-"), Lines{R"(1 "hi")"});
  EXPECT_EQ(listed("caf\xE9\nb", "-"), (Lines{"1 It is not UTF-8", R"(2 "b")"}));
}

TEST(PromptFile, ABadLineOfJsonIsNamedAndTheOthersAreKept) {
  const std::string text = "{\"prompt\": \"a\", \"id\": 7}\n{\"prompt\": \n[1, 2]\n{\"text\": \"a\"}\n3\n" +
                           std::string(100, '[') + "\n{\"messages\": [{\"role\": \"user\"}]}\n[1e999]";
  EXPECT_EQ(listed(text, "-"),
            (Lines{R"(1 "a")", "2 Its JSON is bro", "3 [1,2]", "4 It needs either", "5 It holds no pro",
                   "6 It nests too de", R"(7 [{"role":"user"}])", "8 It holds a numb"}));
}

TEST(PromptFile, AFileThatWouldBeMisreadIsRefused) {
  for (const auto& [bytes, cause] :
       {std::pair("[\n\"a\",\n\"b\"\n]"s, "one JSON document"), std::pair("[\"a\", \"b\"]"s, "one JSON document"),
        std::pair("a\0b\0"s, "NUL"), std::pair(" \n"s, "no prompts")}) {
    const std::string contents = bytes;
    EXPECT_TRUE(throws<ArgumentError>([&] { parse_prompt_file(contents, "p.json"); }, {"p.json", cause}));
  }
}

}  // namespace
}  // namespace headrace::internal
