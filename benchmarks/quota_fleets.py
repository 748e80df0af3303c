"""The seeded fleets of `synthetic`, divided among teams that each have a quota."""

import random
from collections import Counter

from benchmarks.synthetic import TEAMS, Synthetic
from tests import builders as b

PRIORITIES = (0, 0, 0, 10, 100)


class Divided(Synthetic):
    """Two teams a cluster. A tenth of them are quiet: they want nothing yet, and are guaranteed one node each.

    The others are guaranteed up to three quarters of each reservation. One in ten of them does not lend, a third have a
    ceiling on priority, and half have each kind of limit. A fifth of the limits are below what the team would use.
    """

    def __init__(self, seed, clusters, mixed=False):
        super().__init__(seed, clusters, mixed)
        self._rng = rng = random.Random(seed)
        parts = {team: [f"{team}-{index}" for index in range(max(1, clusters * 9 // 20))] for team in TEAMS}
        self.needs = [(need._replace(team=rng.choice(parts[need.team])), count) for need, count in self.needs]
        self.bought = [
            bought._replace(teams=bought.teams and tuple(part for team in bought.teams for part in parts[team]))
            for bought in self.bought
        ]
        self._priorities = [rng.choice(PRIORITIES) for _ in self.needs]
        self._unpromised = [bought.nodes * bought.machine.gpus * 3 // 4 for bought in self.bought]
        self.quiet = dict(self._quiet_teams(clusters // 5))
        """The reservation and the GPUs that each is guaranteed."""
        self.quotas = [b.quota(team, {name: gpus}) for team, (name, gpus) in self.quiet.items()]
        self.quotas += [self._quota(team) for team_parts in parts.values() for team in team_parts]

    def _quiet_teams(self, count):
        open_to_all = [index for index, bought in enumerate(self.bought) if not bought.teams and bought.nodes > 1]
        for number, index in enumerate(self._rng.sample(open_to_all, min(count, len(open_to_all)))):
            self._unpromised[index] -= (gpus := self.bought[index].machine.gpus)
            yield f"quiet-{number}", (f"r{index}", gpus)

    def _quota(self, team):
        rng, guaranteed, limits = self._rng, Counter(), {}
        needs = [(need, count * self.gpus_of(need)) for need, count in self.needs if need.team == team]
        for need, gpus in rng.sample(needs, min(4, len(needs))):
            usable = [i for i, bought in enumerate(self.bought) if need.may_use(bought) and self._unpromised[i] >= gpus]
            if usable:
                self._unpromised[index := rng.choice(usable)] -= gpus
                guaranteed[f"r{index}"] += gpus
        wanted = sum(gpus for _, gpus in needs)
        if rng.random() < 0.5:
            limits["gpus"] = int(wanted * (0.8 if rng.random() < 0.2 else 1.5))
        if rng.random() < 0.5:  # The dearest GPU costs $8 an hour.
            limits["hourlyCost"] = str(wanted // 4 if rng.random() < 0.2 else wanted * 16)
        ceiling = {"maxPriority": 10} if rng.random() < 1 / 3 else {}
        return b.quota(team, guaranteed, lend=rng.random() >= 0.1, limits=limits, **ceiling)

    @staticmethod
    def gpus_of(need):
        return sum(gpus * pods for gpus, pods in need.engines)

    def deployment(self, index, more=0):
        made = super().deployment(index, more)
        made["spec"]["template"]["spec"]["placement"]["priority"] = self._priorities[index]
        return made

    def manifests(self):
        """Yield everything but the quotas."""
        yield from super().manifests()
        yield from (b.deployment("model", 0, team) for team in self.quiet)

    def over_gpu_limits(self, replicas):
        """Return the teams whose replicas have more GPUs than their quota allows."""
        held = Counter()
        for replica in replicas:
            held[replica.namespace] += self.gpus_of(self.needs[int(replica.deployment.removeprefix("model-"))][0])
        limits = {quota["metadata"]["name"]: quota["spec"].get("limits", {}) for quota in self.quotas}
        return [team for team, gpus in held.items() if gpus > limits[team].get("gpus", gpus)]
