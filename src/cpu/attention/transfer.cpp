#include <array>

#include "cpu/attention/attention.h"
#include "cpu/attention/heads.h"
#include "cpu/attention/rotation.h"

namespace qmill::cpu {
namespace {

void transfer_head(const attn::Transfer& transfer, const Rotation& rotation, int token, int head,
                   int member) {
  const attn::HeadRows& source = transfer.from.rows[member];
  const attn::HeadRows& target = transfer.to.rows[member];
  const auto from = transfer.from.place(token, head);
  const auto to = transfer.to.place(token, head);
  if (!target.has(to.outer)) return;
  if (transfer.keeps_codes(member)) {
    const std::byte* group =
        source.has(from.outer) ? source.group(from.outer, from.token, head) : nullptr;
    for (int block = 0; block < source.dim / kv::kBlockChannels; ++block) {
      attn::copy_codes({source.encoding}, block, group, from.token % kv::Group::kTokens,
                       target.group(to.outer, to.token, head), to.token % kv::Group::kTokens);
    }
    return;
  }
  std::array<float, kMaxHeadDim> channels{};
  if (source.has(from.outer)) load_head(source, from.outer, from.token, head, channels);
  if (transfer.rotates(member)) {
    if (transfer.turns_again()) rotation.mix(channels);
    rotation.apply(channels);
  }
  store_head(channels, target, to.outer, to.token, head, transfer.preparation.fixed_scales[member]);
}

}  // namespace

void transfer(ThreadPool& pool, const attn::Transfer& transfer) {
  pool.run(transfer.tokens, [&](int64_t task, int) {
    const auto token = static_cast<int>(task);
    const Rotation rotation(transfer.preparation, token, 0);
    for (int member = 0; member < transfer.members; ++member) {
      for (int head = 0; head < transfer.heads; ++head)
        transfer_head(transfer, rotation, token, head, member);
    }
  });
}

}  // namespace qmill::cpu
