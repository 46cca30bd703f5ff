"""Hosts agree on who is in the job, whatever their network delays or drops."""

import copy
import itertools
import random
from collections import Counter

import pytest

from shoal.launch.survival.views import Cluster, HostStatus, RankStatus, State
from shoal.system.membership import Wait, host_of


class Network:
    """Each host has one rank, which does at once what its launcher would tell it."""

    def __init__(self, count):
        self.hosts = {n: HostStatus(n, n, [at]) for at, n in enumerate("abcde"[:count])}
        self.heard = {name: {} for name in self.hosts}
        self.links = set(map(frozenset, itertools.combinations(self.hosts, 2)))
        self.installed, self._entered, self._serials = {}, Counter(), itertools.count()
        for own in self.hosts.values():
            self._start_rank(own)
        self.settle()

    def divide(self, *sides):
        self.links = {frozenset(pair) for side in sides for pair in itertools.combinations(side, 2)}

    def send(self, source, target):
        """Only a missing message shows a host that a link is down."""
        own = self.hosts[target]
        is_linked = frozenset((source, target)) in self.links
        own.sees = sorted(set(own.sees) - {source} | ({source} if is_linked else set()))
        if is_linked:
            self.heard[target][source] = copy.deepcopy(self.hosts[source])

    def decide(self, name):
        own = self.hosts[name]
        cluster = Cluster(own, self.heard[name])
        cluster.propose(len(self.hosts))
        if not (view := own.installed):
            return
        assert self.installed.setdefault(view.number, view) == view
        ((member, rank),) = own.ranks.items()
        joiners = [
            n
            for host in cluster.reachable.values()
            for n, each in host.ranks.items()
            if each.state is State.JOINING and n not in view.members
        ]
        if member not in view.members:
            if rank.state in (State.RUNNING, State.WAITING):
                self._start_rank(own)
            elif cluster.members:
                rank.state = State.JOINING
        elif rank.view < view.number:
            rank.state, rank.view = State.RUNNING, view.number
            self._entered[view.number] += own.dissolved < view.number
        elif rank.state is State.RUNNING and (own.dissolved == view.number or joiners):
            rank.state, rank.wait = State.WAITING, Wait(0, admitted=joiners)

    def settle(self):
        for _ in range(25):
            for pair in itertools.permutations(self.hosts, 2):
                self.send(*pair)
            for name in self.hosts:
                self.decide(name)

    def training(self):
        """The hosts whose ranks are in a view that stands."""
        return "".join(
            name
            for name, own in self.hosts.items()
            for member, rank in own.ranks.items()
            if rank.state is State.RUNNING and own.dissolved < own.installed.number
            if member in own.installed.members
        )

    def is_one_chain(self):
        """Whether each view in which ranks could train descends from the one before."""
        formed = sorted(n for n, v in self.installed.items() if self._entered[n] == len(v.members))
        for earlier, number in itertools.pairwise(formed):
            while number > earlier:
                number = self.installed[number].base
            if number != earlier:
                return False
        return len(formed) > 1

    def _start_rank(self, own):
        own.ranks = {f"{own.id}.{next(self._serials)}": RankStatus()}


@pytest.mark.parametrize(
    "count, sides, winners",
    [
        (3, ("a", "bc"), "bc"),
        (3, ("a", "b", "c"), ""),
        (2, ("a", "b"), "a"),
        (4, ("ad", "bc"), "ad"),
        (5, ("ab", "cde"), "cde"),
    ],
)
def test_one_side_of_a_partition_goes_on_and_the_other_joins_later(count, sides, winners):
    network = Network(count)
    network.divide(*sides)
    network.settle()
    assert network.training() == winners
    network.divide(everyone := "".join(network.hosts))
    network.settle()
    assert network.training() == everyone


def test_a_host_that_comes_back_link_by_link_does_not_disturb_the_others():
    network = Network(3)
    network.divide("ab")
    network.settle()
    number = network.hosts["a"].installed.number
    network.send("a", "c"), network.decide("c"), network.send("c", "a"), network.decide("a")
    assert network.hosts["a"].dissolved < number


def test_a_quorum_is_of_the_hosts_that_were_left():
    network = Network(5)
    for side in ("cde", "de", "d"):
        network.divide(side)
        network.settle()
        assert network.training() == side


def test_a_host_that_is_known_to_have_ended_has_no_vote():
    network = Network(2)
    network.divide("b")
    network.hosts["b"].ended.append("a")
    for _ in range(5):
        network.send("a", "b")
        network.decide("b")
    assert list(map(host_of, network.hosts["b"].installed.members)) == ["b"]


@pytest.mark.parametrize("seed", range(20))
def test_views_form_one_chain_under_any_delays_and_broken_links(seed):
    chance = random.Random(seed)
    network = Network(chance.randint(2, 5))
    names, links = list(network.hosts), sorted(map(sorted, network.links))
    for _ in range(1500):
        if chance.random() < 0.02:
            network.links = {frozenset(each) for each in links if chance.random() < 0.7}
        network.send(*chance.sample(names, 2))
        network.decide(chance.choice(names))
    network.divide(names)
    network.settle()
    assert network.training() == "".join(names) and network.is_one_chain()
