#include "train/exchange_queue.h"

#include <utility>

namespace headrace::detail {

void OpenExchange::conclude() const {
  for (std::size_t index = 0; index < authors.size(); ++index) {
    if (const auto alive = authors[index].lock()) transfers.afterwards[index]();
  }
}

OpenExchange& ExchangeQueue::push(OpenExchange exchange) {
  other_values_ += exchange.other_values;
  return open_.emplace_back(std::move(exchange));
}

OpenExchange ExchangeQueue::pop() {
  OpenExchange exchange = std::move(open_.front());
  open_.pop_front();
  other_values_ -= exchange.other_values;
  return exchange;
}

}  // namespace headrace::detail
