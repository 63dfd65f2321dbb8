"""Which strategy to try on which kernel: KernelBand's masked UCB over (cluster, strategy) arms (arXiv 2511.18868)."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

from torch_kband.search.attempt import Attempt
from torch_kband.search.clusters import Cluster, partition
from torch_kband.search.roofline import Signature
from torch_kband.search.strategies import STRATEGIES


@dataclass(frozen=True)
class Policy:
    clusters: int = 3
    recluster_every: int = 10  # pulls
    saturation: float = 75.0  # percent of peak at which a resource's strategies close
    exploration: float = 0.1
    prior_reward: float = 0.05
    temperature: float = 25.0  # of the softmax over parents, in percent of headroom
    # Slow kernels have the most headroom and are the easiest to improve, but only the fastest counts. These two,
    # which KernelBand does not have, hold the search near it.
    lag_penalty: float = 1.0  # reward taken off for each unit of ln(time / best time)
    reward_against_best: bool = True  # rather than against the parent


DEFAULT = Policy()
PUBLISHED = Policy(exploration=2.0, prior_reward=0.5, temperature=1.0, lag_penalty=0.0, reward_against_best=False)
_REWARD_RESOLUTION = 0.03  # a lag that costs this much reward makes a parent e times less likely


@dataclass(eq=False)
class Pull:
    parent: Attempt
    strategy: str
    time_to_beat: float
    reward: float = 0.0  # so a pull counts as a failure until it is measured, which spreads a batch over the arms


class Bandit:
    def __init__(self, policy: Policy, signature: Callable[[Attempt], Signature], rng: random.Random) -> None:
        self._policy, self._signature, self._rng = policy, signature, rng
        self._signatures: dict[Attempt, Signature] = {}
        self._clusters: list[Cluster] = []
        self._clustered_at: int | None = None
        self._pulls: list[Pull] = []  # kept by parent, so that an arm's statistics follow its kernels
        self._spent: set[tuple[Attempt, str]] = set()
        self._best = math.inf

    def reward(self, pull: Pull, child: Attempt) -> None:
        pull.reward = max(0.0, 1 - child.milliseconds / pull.time_to_beat)

    def pull(self) -> Pull | None:
        """None once no kernel has a move left."""
        self._recluster_if_due()
        arms = [(cluster, strategy) for cluster in self._clusters for strategy in self._open_strategies(cluster)]
        if not arms:
            return None
        self._rng.shuffle(arms)  # breaks ties
        cluster, strategy = max(arms, key=lambda arm: self._upper_bound(*arm))
        parent = self._draw_parent(self._parents(cluster, strategy), strategy)
        pull = Pull(parent, strategy, self._best if self._policy.reward_against_best else parent.milliseconds)
        self._pulls.append(pull)
        return pull

    def retract(self, pull: Pull) -> None:
        """No proposer had anything for this parent and strategy."""
        self._pulls.remove(pull)
        self._spent.add((pull.parent, pull.strategy))

    def add(self, attempt: Attempt) -> None:
        """A correct kernel joins the pool, in its parent's cluster."""
        self._signatures[attempt] = self._signature(attempt)
        self._best = min(self._best, attempt.milliseconds)
        if not self._clusters:
            self._clusters.append(Cluster([], attempt))
        homes = (cluster for cluster in self._clusters if attempt.candidate.parent in cluster.members)
        next(homes, self._clusters[0]).members.append(attempt)

    def _recluster_if_due(self) -> None:
        policy, pool = self._policy, list(self._signatures)
        due = self._clustered_at is None or len(self._pulls) >= self._clustered_at + policy.recluster_every
        if due and len(pool) >= 2 * policy.clusters:
            self._clusters = partition(pool, policy.clusters, self._rng.getrandbits(31))
            self._clustered_at = len(self._pulls)

    def _open_strategies(self, cluster: Cluster) -> list[str]:
        headroom = {name: self._headroom(cluster.centre, name) for name in STRATEGIES if self._parents(cluster, name)}
        most = max(headroom.values(), default=0.0)
        return [name for name, room in headroom.items() if room > 0 or room == most or not STRATEGIES[name].resource]

    def _upper_bound(self, cluster: Cluster, strategy: str) -> float:
        rewards = [self._policy.prior_reward]
        rewards += [pull.reward for pull in self._pulls if pull.strategy == strategy and pull.parent in cluster.members]
        bonus = self._policy.exploration * math.sqrt(math.log(len(self._pulls) + 1) / len(rewards))
        return sum(rewards) / len(rewards) + bonus - min(map(self._penalty, self._parents(cluster, strategy)))

    def _draw_parent(self, parents: list[Attempt], strategy: str) -> Attempt:
        logits = [
            self._headroom(parent, strategy) / self._policy.temperature - self._penalty(parent) / _REWARD_RESOLUTION
            for parent in parents
        ]
        top = max(logits)
        return self._rng.choices(parents, [math.exp(logit - top) for logit in logits])[0]

    def _parents(self, cluster: Cluster, strategy: str) -> list[Attempt]:
        return [member for member in cluster.members if (member, strategy) not in self._spent]

    def _headroom(self, attempt: Attempt, strategy: str) -> float:
        used, resource = self._signatures[attempt], STRATEGIES[strategy].resource
        return self._policy.saturation - (used[resource] if resource else max(used.values()))

    def _penalty(self, attempt: Attempt) -> float:
        return self._policy.lag_penalty * math.log(attempt.milliseconds / self._best)
