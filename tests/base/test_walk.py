from finalizer.base.walk import post_order, walk

EDGES = {"a": "bc", "b": "d", "c": "da", "d": ""}


def test_a_walk_gives_each_item_once_and_the_nearest_first():
    assert "".join(walk("aa", EDGES.get)) == "abcd"


def test_a_walk_gives_an_item_that_stops_it_and_nothing_behind():
    assert "".join(walk("a", EDGES.get, stop=lambda item: item in "bc")) == "abc"


def test_post_order_gives_an_item_after_those_that_it_leads_to():
    assert "".join(post_order("a", EDGES.get)) == "dbca"
    assert "".join(post_order("a", EDGES.get, done={"b", "d"})) == "ca"


def test_depth_is_no_limit():
    def step(number):
        return [number + 1] * (number < 50_000)

    assert list(walk([0], step)) == list(post_order([0], step))[::-1] == list(range(50_001))
