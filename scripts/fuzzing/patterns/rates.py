"""Work that is repeated, unread, or done for each id."""

import tensorflow as tf


def id_tower(c):
    ids = c.pick(lambda: c.ids(40), lambda: c.ids(40, "length"), lambda: c.ids(40, 1))()
    y = c.layer(c.leaked(c.layer(tf.gather(c.table(40, c.width), ids))))
    return tf.reshape(y, [-1, c.width]) if ids.shape[1:] == [1] and c.maybe(0.5) else y


def _repeated_user(c, items):
    user, count = c.input("users", c.width), tf.shape(items)[0]
    return c.pick(
        lambda: tf.tile(user, [count, 1]),
        lambda: tf.repeat(user, count, 0),
        lambda: tf.broadcast_to(user, [count, c.width]),
        lambda: tf.gather(user, c.ids("users")),
    )()


def tiled_user(c):
    items = c.rows()
    users = c.layer(_repeated_user(c, items))
    y = c.layer(tf.concat([c.leaked(users), items], 1))
    return c.layer(y) if c.maybe(0.5) else y


def several_user_inputs(c):
    items = c.rows()
    count = [tf.shape(items)[0], 1]
    ids = tf.tile(c.input("users", 2, dtype="int32", count=20), count)
    parts = [tf.tile(c.input("users", c.width), count) for _ in range(2)]
    parts += [tf.reshape(tf.gather(c.table(20, 4), ids), [-1, 8])] if c.maybe(0.5) else []
    parts = [c.layer(tf.concat(parts, 1))] if c.maybe(0.6) else parts
    return c.layer(tf.concat([*parts, items], 1))


def repeated_row(c):
    """With the one row that a signature declares, `tf.repeat` writes sizes as constants."""
    items = c.rows()
    user = c.input("users", c.width, declared={"users": 1})
    return c.layer(tf.concat([c.layer(tf.repeat(user, tf.shape(items)[0], 0)), items], 1))


def user_times_items(c):
    items = c.rows()
    return c.layer(_repeated_user(c, items), items.shape[-1]) * items


def picked_rows(c):
    return c.layer(c.layer(tf.gather(c.input("candidates", c.width), c.ids("candidates"))))


def user_beside_each_position(c):
    x, user = c.sequence(), c.rows()
    users = tf.tile(user[:, None], [1, c.size(x, 1), 1])
    return c.layer(tf.concat([c.layer(users) if c.maybe(0.5) else users, x], -1))


def all_items(c):
    user, count = c.rows(), 24
    users = tf.tile(user[:, None], [1, count, 1])
    items = tf.tile(c.table(count, c.width)[None], [c.size(user, 0), 1, 1])
    pairs = tf.concat([users, items], 2)
    pairs = tf.reshape(pairs, [-1, pairs.shape[-1]]) if c.maybe(0.5) else pairs
    return tf.reshape(c.dense(c.layer(pairs), 1), [-1, count])


def looked_up_part(c):
    ids = c.ids(20, *c.pick([], [1]))
    rows = tf.reshape(tf.gather(c.table(20, 4 * c.width), ids), [-1, 4 * c.width])
    y = c.layer(tf.concat([rows, c.rows()], 1))
    return c.layer(y) if c.maybe(0.3) else y


def one_hot(c):
    depth = 8 * c.width

    def counts(**options):
        ids = tf.cast(c.ids(depth, c.pick("length", "length", 3)), tf.int32)
        if tf.__version__.startswith("2.15."):  # It counts a negative id outside its buffer.
            ids = tf.maximum(ids, 0)
        found = tf.math.bincount(ids, None, depth, depth, tf.float32, axis=-1, **options)
        found.set_shape([ids.shape[0], depth])
        return found

    encodings = (
        lambda: tf.one_hot(c.ids(depth), depth),
        lambda: tf.one_hot(tf.squeeze(c.ids(depth, 1), -1), depth),
        lambda: tf.reduce_sum(tf.one_hot(c.ids(depth, "length"), depth), 1),
        lambda: tf.reduce_max(tf.one_hot(c.ids(depth, c.pick("length", 1)), depth), 1),
        lambda: tf.reshape(tf.one_hot(c.ids(depth, 3), depth), [-1, 3 * depth]),
        lambda: tf.one_hot(c.ids(depth), depth, 0.9, 0.1),
        counts,
        lambda: counts(binary_output=True),
    )
    parts = [c.pick(*encodings)() for _ in range(c.pick(1, 1, 2))]
    parts += [c.rows()] if c.maybe(0.4) else []
    y = c.layer(tf.concat(parts, 1))
    return c.layer(y) if c.maybe(0.3) else y


def one_position(c):
    y = c.layer(c.leaked(c.layer(c.sequence())))
    return c.pick(
        lambda: y[:, 0],
        lambda: y[:, -1],
        lambda: y[:, 2],
        lambda: y[:, -2:],
        lambda: y[:, ::2],
        lambda: tf.slice(y, [0, 0, 0], [-1, 2, -1]),
    )()


def first_token(c):
    """On what an earlier pattern made, such as attention."""
    x = c.sequence()
    weighted = x * c.input("batch", "length")[..., None] if c.maybe(0.4) else x
    return c.layer(weighted)[:, c.pick(0, -1, 1)]


def gathered_scores(c):
    count = 32 * c.width
    scores = c.leaked(c.dense(c.rows(), count))
    scores = tf.sigmoid(scores) if c.maybe(0.5) else scores
    if c.maybe(0.6):
        return tf.gather(scores, c.ids(count, "candidates"), batch_dims=1)
    return tf.gather(scores, c.input("candidates", dtype="int32", count=count), axis=1)


def gathered_positions(c):
    y = c.layer(c.layer(c.sequence()))
    return tf.gather(y, c.ids("length", *c.pick([], ["candidates"])), batch_dims=1, axis=1)


def experts(c):
    x, activation = c.rows_or_sequence(), c.pick(tf.nn.relu, tf.tanh)
    kernels = [c.weight(x.shape[-1], c.width) for _ in range(4)]
    results = [activation(tf.nn.bias_add(x @ each, c.weight(c.width))) for each in kernels]
    c.leaked(results[0])
    if c.maybe(0.3):
        return tf.concat(results, -1)
    axis = c.pick(-1, -2)
    return tf.reduce_mean(tf.stack(results, axis), axis)


def two_heads(c):
    x = c.rows()
    return tf.tanh(x @ c.weight(x.shape[-1], c.width)) * tf.tanh(x @ c.weight(x.shape[-1], c.width))
