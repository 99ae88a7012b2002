import pytest
from hypothesis import given
from hypothesis import strategies as st

from truejepa.data.manifest import EpisodeEntry
from truejepa.data.splits import SplitRule
from truejepa.errors import DataError


def entries(count, groups=1, first=0, prefix="g"):
    return [
        EpisodeEntry(
            id=f"e{index}", group=f"{prefix}{index % groups}", frames=9, digest=f"{first + index:064x}"
        )
        for index in range(count)
    ]


@given(count=st.integers(12, 60), groups=st.integers(1, 12))
def test_a_split_is_a_partition_that_keeps_groups_whole(count, groups):
    listed = entries(count, groups)
    *parts, seen = SplitRule().apply(listed)
    assert sorted(index for part in parts for index in part) == list(range(count))
    assert all(len(part) for part in parts)
    assert seen.by == ("group" if groups >= 3 else "episode")
    if seen.by == "group":
        assert sum(len({listed[index].group for index in part}) for part in parts) == groups
    assert seen.split_for_evaluation(listed, needs_fit=True)[1].tolist() == parts[2].tolist()


def test_the_order_of_episodes_does_not_change_the_split():
    forward, backward = entries(40), entries(40)[::-1]
    held_out = [{listed[i].id for i in SplitRule().apply(listed).held_out} for listed in (forward, backward)]
    assert held_out[0] == held_out[1]
    assert len(held_out[0]) == 8


def test_too_few_units_are_refused():
    with pytest.raises(DataError, match="Of 2 episodes"):
        SplitRule().apply(entries(2))
    with pytest.raises(DataError, match=r"data\.split\.by=episode"):
        SplitRule(by="group").apply(entries(20, groups=2))


def test_training_episodes_are_never_scored_under_another_name():
    seen = SplitRule().apply(entries(20)).seen
    renamed = entries(30, first=10)
    for needs_fit in True, False:
        _, scored = seen.split_for_evaluation(renamed, needs_fit=needs_fit)
        assert not {renamed[index].digest for index in scored} & set(seen.digests)


def test_new_episodes_of_a_seen_group_are_not_scored():
    seen = SplitRule().apply(entries(20, groups=5)).seen
    more = entries(20, groups=5, first=100)
    assert {more[index].group for index in seen.split_for_evaluation(more, needs_fit=False)[1]}.isdisjoint(
        seen.groups
    )


def test_new_data_is_scored_whole_unless_a_probe_needs_half():
    seen = SplitRule().apply(entries(20)).seen
    new = entries(10, first=100)
    assert list(map(len, seen.split_for_evaluation(new, needs_fit=False))) == [0, 10]
    assert list(map(len, seen.split_for_evaluation(new, needs_fit=True))) == [5, 5]


def test_a_probe_on_new_groups_is_scored_on_other_groups():
    new = entries(20, groups=4, first=100, prefix="new")
    fit, scored = SplitRule().apply(entries(20, groups=5)).seen.split_for_evaluation(new, needs_fit=True)
    assert (len(fit), len(scored)) == (10, 10)
    assert {new[index].group for index in fit}.isdisjoint(new[index].group for index in scored)


def test_data_that_was_all_trained_on_is_refused():
    listed = entries(20)
    split = SplitRule().apply(listed)
    with pytest.raises(DataError, match="No episode is left"):
        split.seen.split_for_evaluation([listed[index] for index in split.train], needs_fit=False)


@given(count=st.integers(3, 80), groups=st.integers(3, 12))
def test_stratified_validation_comes_from_groups_that_train(count, groups):
    listed = entries(count, groups)
    plain, split = SplitRule().apply(listed), SplitRule(stratify=True).apply(listed)
    assert sorted([*split.train, *split.validation, *split.held_out]) == list(range(count))
    assert split.held_out.tolist() == plain.held_out.tolist()
    trained, validated = ({listed[index].group for index in part} for part in split[:2])
    assert validated
    if count >= 4 * groups:
        assert validated == trained
    assert split.seen.familiar or not validated & trained
    assert not {listed[index].digest for index in split.train} & set(split.seen.familiar)
