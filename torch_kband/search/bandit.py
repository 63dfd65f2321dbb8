"""Which strategy to try on which kernel: KernelBand's masked UCB over (cluster, strategy) arms (arXiv 2511.18868)."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch_kband.search.attempt import Attempt
from torch_kband.search.clusters import Cluster, partition
from torch_kband.search.priors import UNKNOWN_REWARD, Priors
from torch_kband.search.roofline import Signature
from torch_kband.search.strategies import STRATEGIES

BUILT_IN, LLM = "built-in", "llm"  # the proposers; each has arms of its own


@dataclass(frozen=True)
class Policy:
    clusters: int = 3
    recluster_every: int = 10  # pulls
    masked: bool = True
    saturation: float = 75.0  # percent of peak at which a resource's strategies close
    exploration: float = 0.1
    prior_reward: float = UNKNOWN_REWARD
    temperature: float = 25.0  # of the softmax over parents, in percent of headroom
    # Slow kernels have the most headroom and are the easiest to improve, but only the fastest counts. These two,
    # which KernelBand does not have, hold the search near it.
    lag_penalty: float = 1.0  # reward taken off for each unit of ln(time / best time)
    reward_against_best: bool = True  # rather than against the parent
    learnt_priors: bool = True  # rather than `prior_reward` for every arm
    # A built-in move lags as its forecast does, this many times over. At 0 it is a random one, and lags as its parent.
    forecast_weight: float = 3.0
    llm_rounds: int = 20  # kernels that an LLM is asked for
    llm_patience: int = 8  # of them in a row without a gain


DEFAULT = Policy()
PUBLISHED = Policy(
    exploration=2.0,
    prior_reward=0.5,
    temperature=1.0,
    lag_penalty=0.0,
    reward_against_best=False,
    learnt_priors=False,
    forecast_weight=0.0,
    llm_patience=20,
)
POLICIES = {"default": DEFAULT, "published": PUBLISHED}
_REWARD_RESOLUTION = 0.03  # a lag that costs this much reward makes a parent e times less likely

# The milliseconds that a parent's best move of a strategy may reach; None if it has no such move left.
Outlook = Callable[[Attempt, str], float | None]


@dataclass(eq=False)
class Pull:
    proposer: str
    parent: Attempt
    strategy: str
    time_to_beat: float
    reward: float = 0.0  # so a pull counts as a failure until it is measured, which spreads a batch over the arms
    teaches: bool = False  # measured, under a policy that learns priors


@dataclass(frozen=True)
class Arm:
    proposer: str
    cluster: Cluster
    strategy: str
    penalties: Mapping[Attempt, float]  # for lagging behind the best, of the members that still have such a move


class Bandit:
    def __init__(
        self,
        policy: Policy,
        signature: Callable[[Attempt], Signature],
        rng: random.Random,
        priors: Priors | None = None,
        profile: Callable[[Sequence[Attempt]], None] = lambda centres: None,
    ) -> None:
        self.policy, self._signature, self._rng, self._profile = policy, signature, rng, profile
        self._priors = priors or Priors()
        self._pool: list[Attempt] = []
        self._clusters: list[Cluster] = []
        self._clustered_at: int | None = None
        self.pulls: list[Pull] = []  # kept by parent, so that an arm's statistics follow its kernels
        self._spent: set[tuple[str, Attempt, str]] = set()
        self._best = math.inf

    def reward(self, pull: Pull, child: Attempt) -> None:
        pull.reward = max(0.0, 1 - child.milliseconds / pull.time_to_beat)
        pull.teaches = self.policy.learnt_priors

    def pull(self, proposer: str = BUILT_IN, outlook: Outlook | None = None) -> Pull | None:
        """None once no kernel has a move left."""
        self._recluster_if_due()
        arms = [arm for cluster in self._clusters for arm in self._open_arms(proposer, cluster, outlook)]
        if not arms:
            return None
        arm = self.choose(arms)
        return self.note(proposer, self._draw_parent(arm), arm.strategy)

    def choose(self, arms: Sequence[Arm]) -> Arm:
        return max(self._rng.sample(arms, len(arms)), key=self._upper_bound)  # the shuffle breaks ties

    def note(self, proposer: str, parent: Attempt, strategy: str) -> Pull:
        """Count a pull, also one that an earlier run made."""
        to_beat = self._best if self.policy.reward_against_best else parent.milliseconds
        self.pulls.append(Pull(proposer, parent, strategy, to_beat))
        return self.pulls[-1]

    def retract(self, pull: Pull) -> None:
        """The proposer had nothing for this parent and strategy."""
        self.pulls.remove(pull)
        self._spent.add((pull.proposer, pull.parent, pull.strategy))

    def add(self, attempt: Attempt) -> None:
        """A correct kernel joins the pool, in its parent's cluster."""
        self._pool.append(attempt)
        self._best = min(self._best, attempt.milliseconds)
        if not self._clusters:
            self._clusters.append(Cluster([], attempt))
        homes = (cluster for cluster in self._clusters if attempt.candidate.parent in cluster.members)
        next(homes, self._clusters[0]).members.append(attempt)

    def _recluster_if_due(self) -> None:
        policy = self.policy
        due = self._clustered_at is None or len(self.pulls) >= self._clustered_at + policy.recluster_every
        if due and len(self._pool) >= 2 * policy.clusters:
            self._clusters = partition(self._pool, policy.clusters, self._rng.getrandbits(31))
            self._clustered_at = len(self.pulls)
            self._profile([cluster.centre for cluster in self._clusters])

    def _open_arms(self, proposer: str, cluster: Cluster, outlook: Outlook | None) -> list[Arm]:
        arms, weight = [], self.policy.lag_penalty * (self.policy.forecast_weight if outlook else 1.0)
        for strategy in STRATEGIES:
            parents = (one for one in cluster.members if (proposer, one, strategy) not in self._spent)
            times = ((one, outlook(one, strategy) if outlook else one.milliseconds) for one in parents)
            if penalties := {one: weight * math.log(time / self._best) for one, time in times if time}:
                arms.append(Arm(proposer, cluster, strategy, penalties))
        headroom = [self._headroom(cluster.centre, arm.strategy) for arm in arms]
        return [
            arm
            for arm, room in zip(arms, headroom)
            if room > 0 or room == max(headroom) or not STRATEGIES[arm.strategy].resource or not self.policy.masked
        ]

    def _upper_bound(self, arm: Arm) -> float:
        policy, own = self.policy, [pull for pull in self.pulls if pull.proposer == arm.proposer]
        leader, members = min(arm.penalties, key=arm.penalties.__getitem__), set(arm.cluster.members)
        prior = self._priors.reward(arm.proposer, leader, arm.strategy) if policy.learnt_priors else None
        rewards = [policy.prior_reward if prior is None else prior]
        rewards += [pull.reward for pull in own if pull.strategy == arm.strategy and pull.parent in members]
        bonus = policy.exploration * math.sqrt(math.log(len(own) + 1) / len(rewards))
        return sum(rewards) / len(rewards) + bonus - arm.penalties[leader]

    def _draw_parent(self, arm: Arm) -> Attempt:
        logits = [
            self._headroom(parent, arm.strategy) / self.policy.temperature - penalty / _REWARD_RESOLUTION
            for parent, penalty in arm.penalties.items()
        ]
        top = max(logits)
        return self._rng.choices(list(arm.penalties), [math.exp(logit - top) for logit in logits])[0]

    def _headroom(self, attempt: Attempt, strategy: str) -> float:
        used, resource = self._signature(attempt), STRATEGIES[strategy].resource
        return self.policy.saturation - (used[resource] if resource else max(used.values()))
