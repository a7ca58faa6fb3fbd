"""Many features of one value a row, as feature columns and Keras' preprocessing spell them."""

import tensorflow as tf

_FEATURES = 5


def _sparse_ids(c, count):
    """A categorical column on a dense input."""
    is_text = c.maybe(0.5)
    dense = c.input("batch", c.pick(1, 1, "length"), dtype="string" if is_text else "int64")
    places = tf.where(tf.not_equal(dense, "" if is_text else -1))
    values = tf.gather_nd(dense, places)
    values = tf.strings.to_hash_bucket_fast(values, count) if is_text else values
    return tf.SparseTensor(places, values, tf.shape(dense, tf.int64))


def embedding_column(c):
    ids = _sparse_ids(c, 12)
    if c.maybe(0.4):  # As a linear model does.
        ids = tf.sparse.reshape(ids, [ids.dense_shape[0], -1])
    parts = [c.table(6, c.width) for _ in range(2)] if c.maybe(0.4) else c.table(12, c.width)
    rows = tf.nn.safe_embedding_lookup_sparse(parts, ids, combiner=c.pick("mean", "sum", "sqrtn"))
    return tf.reshape(rows, [tf.shape(rows)[0], c.width])


def indicator_column(c):
    depth = 4 * c.width
    hot = tf.one_hot(tf.sparse.to_dense(_sparse_ids(c, depth), -1), depth)
    summed = tf.reduce_sum(hot, [-2])
    return c.layer(tf.reshape(summed, [tf.shape(summed)[0], depth]))


def partitioned_table(c):
    parts = [c.table(count, c.width) for count in c.pick([7, 7], [7, 6, 6], [4, 7])]
    ids = c.ids(11, *c.pick([], ["length"]))
    return tf.compat.v1.nn.embedding_lookup(parts, ids, c.pick("div", "mod"))


def _ids_of_features(c):
    axes, is_text = c.pick([], [1], [1]), c.maybe(0.5)
    counts = [c.pick(7, 9, 16) for _ in range(_FEATURES)]
    if not is_text:
        return [(c.input("batch", *axes, dtype="int64", count=n), n) for n in counts]
    hashed = [
        (tf.strings.to_hash_bucket_fast(c.input("batch", *axes, dtype="string"), n), n)
        for n in counts
    ]
    return [(tf.where(ids < 0, ids + n, ids), n) for ids, n in hashed]


def wide_and_deep(c):
    features = _ids_of_features(c)

    def looked_up(width):
        rows = [tf.gather(c.table(count, width), ids) for ids, count in features]
        return [tf.reshape(each, [-1, width]) for each in rows]

    deep, wide = tf.concat(looked_up(4), 1), looked_up(1)
    return c.layer(deep) + (tf.add_n(wide) if c.maybe(0.5) else sum(wide[1:], wide[0]))


def fields(c):
    """As a factorisation machine holds its features."""
    rows = [tf.gather(c.table(count, c.width), ids) for ids, count in _ids_of_features(c)]
    joined = tf.stack(rows, 1) if rows[0].shape.rank == 2 else tf.concat(rows, c.pick(1, -1))
    return tf.reduce_sum(joined, 1)


def numeric_columns(c):
    statistics, flattens = c.pick([], [1], [1, 1]), c.maybe(0.4)
    columns = [
        (c.input("batch", 1) - c.weight(*statistics)) / c.weight(*statistics, positive=True)
        for _ in range(_FEATURES)
    ]
    columns = [tf.reshape(x, [tf.shape(x)[0], 1]) for x in columns] if flattens else columns
    joined = tf.concat(columns + ([c.rows()] if c.maybe(0.4) else []), c.pick(1, -1))
    return c.layer(joined) if c.maybe(0.7) else joined


def flags(c):
    c.has_steps = True
    compare = c.pick(tf.greater, tf.greater_equal, tf.less, tf.less_equal)
    limits = [(10.0, 0.9), (5.0, 0.6), (20.0, 0.45), (50.0, 0.1), (3.0, 2.0), (60.0, 0.05)]
    columns = [compare(c.input("batch", 1) / most, limit) for most, limit in limits]
    return tf.concat([tf.cast(each, tf.float32) for each in columns], 1)
