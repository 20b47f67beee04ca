"""What a CTA of the decode kernel works on, and where things lie in its shared memory."""

from viva_jax.kernels.attention.problem import DecodeConfig, DecodeProblem
from viva_jax.kernels.ptx import memory, threads
from viva_jax.kernels.ptx.launch import Arguments
from viva_jax.kernels.ptx.program import Int, Value, advance, minimum

# A *record* is one head's online softmax over some tokens, in float32: the weighted sum of their
# values, their largest score, the sum of their weights, and two words of padding.
RECORD_TAIL = 4


def record_bytes(p: DecodeProblem) -> int:
    return 4 * (p.width + RECORD_TAIL)


def shared_bytes(p: DecodeProblem, config: DecodeConfig) -> int:
    """For each head: its query, and the records of each warp, the new token and each CTA."""
    return p.team_heads * (2 * p.width + (config.warps + 1 + config.cluster) * record_bytes(p))


class Work:
    """A CTA's place in the problem.

    Attributes:
        position: The new token's slot, which is also how many the row holds; negative for padding.
        first_slot: That of the row and its key head, counted through the whole cache.
        split: Which CTA of its team this is.
    """

    def __init__(self, problem: DecodeProblem, config: DecodeConfig, args: Arguments) -> None:
        self.problem, self.config, self.args = problem, config, args
        cta = threads.cta_index()
        team, self.split = cta // config.splits, cta % config.splits
        group, self.team_of_group = team // problem.teams_per_group, team % problem.teams_per_group
        self.row, self.kv_head = group // problem.kv_heads, group % problem.kv_heads
        self.first_slot = group * problem.capacity
        (self.position,) = memory.load(advance(args.pointer("positions"), self.row, 4))
        self.lane, self.warp = threads.lane_index(), threads.warp_index()

    def head(self, own: Value) -> Value:
        """One of the team's query heads, among the row's. A short team repeats its last."""
        p = self.problem
        return self.kv_head * p.group + minimum(
            self.team_of_group * p.team_heads + own, p.group - 1
        )

    def query(self, own: Value) -> Value:
        """The address of a prepared query."""
        return self.args.shared + own * (2 * self.problem.width)

    def record(self, index: Int, own: Value) -> Value:
        """The address of a head's record; `index` is a warp, or one of those that follow."""
        p = self.problem
        place = (own + index * p.team_heads) * record_bytes(p)
        return self.args.shared + place + 2 * p.width * p.team_heads
