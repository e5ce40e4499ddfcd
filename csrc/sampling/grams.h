// Lookup's index of a text. Runs of tokens are known by a hash alone: a collision, which is
// astronomically rare, would only spoil a guess.
#pragma once

#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

#include "kernels.h"
#include "sampling/gumbel.h"

namespace blockdraft {

class Grams {
 public:
  using Tokens = std::vector<Index>;
  // The token, the order, how often it has followed, out of how many times, and where it last did.
  using Match = std::tuple<Index, Index, Index, Index, Index>;

  explicit Grams(std::vector<Index> orders) : orders_(std::move(orders)) {}

  void extend(const Tokens& tokens) {
    for (const Index token : tokens) {
      for_each_end(text_, [&](uint64_t key, Index) { seen_[key].add(token, text_.size()); });
      text_.push_back(token);
    }
  }

  bool has(const Tokens& gram) const {
    bool found = false;
    for_each_end(gram, [&](uint64_t key, size_t order) {
      found = order == gram.size() && seen_.count(key);
    });
    return found;
  }

  std::vector<Match> followers(const Tokens& suffix) const {
    std::vector<Match> matches;
    for_each_end(suffix, [&](uint64_t key, Index order) {
      const auto entry = seen_.find(key);
      if (entry == seen_.end()) return;
      matches.clear();
      for (const auto& [token, count, position] : {entry->second.last, entry->second.older}) {
        if (count) matches.emplace_back(token, order, count, entry->second.total, position);
      }
    });
    return matches;
  }

 private:
  struct Follower {
    int32_t token = -1, count = 0, position = 0;
  };
  // The last two different tokens to follow a run.
  struct Entry {
    int32_t total = 0;
    Follower last, older;

    void add(int32_t token, int32_t position) {
      if (token != last.token) {
        std::swap(last, older);
        if (token != last.token) last = {token};
      }
      ++total, ++last.count, last.position = position;
    }
  };

  // Visits the key and the length of each end of `tokens` that has one of the orders.
  template <class Visit>
  void for_each_end(const Tokens& tokens, Visit visit) const {
    uint64_t key = 0;
    auto token = tokens.rbegin();
    for (const Index order : orders_) {
      if (order > Index(tokens.size())) return;
      for (; token - tokens.rbegin() < order; ++token) key = split_mix(key + *token + 1);
      visit(key, order);
    }
  }

  std::vector<Index> orders_;
  Tokens text_;
  std::unordered_map<uint64_t, Entry> seen_;
};

}  // namespace blockdraft
