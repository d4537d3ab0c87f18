"""Expressions of all that a `Tensor` takes or refuses, and the arrays that they name."""

import re

import numpy as np

ROWS = 13  # no other axis has this size
BATCHES = {
    "v": (), "x": (6,), "y": (6,), "col": (1,), "seq": (4, 6), "mat": (3, 3), "img": (3, 4, 5),
    "ties": (6,), "odd": (6,), "even": (6,), "ids": (2,),
}  # fmt: skip
WEIGHTS = {"s": (), "b": (6,), "w": (5, 6), "sq": (6, 6), "ker": (2, 3, 4, 5)}
CONSTANTS = {"c": (6,), "cm": (6, 4)}


def drawn():
    rng = np.random.default_rng(0)
    shapes = {name: (ROWS, *shape) for name, shape in BATCHES.items()} | WEIGHTS | CONSTANTS
    arrays = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    arrays["ties"] = rng.integers(-2, 3, (ROWS, 6)).astype(float)
    arrays["ties"][:2] = [[0], [1]]
    pairs = np.meshgrid(*[[0.0, -0.0, 1, 0.5, -2.5, np.inf, -np.inf, np.nan]] * 2)
    arrays["odd"], arrays["even"] = (np.resize(each, (ROWS, 6)) for each in pairs)
    arrays["ids"] = rng.integers(5, size=(ROWS, 2)).astype(float)
    return arrays


ARRAYS = drawn()


def words(text):
    return text.split()


def lines(text):
    """A line that ends in a comma, or that is followed by "::", goes on."""
    joined = re.sub(r"(?<=,)\n +|\n +(?=::)", " ", text)
    return [line.strip() for line in joined.strip().splitlines()]


UNARY = words("""
    absolute fabs negative positive conjugate reciprocal square sign floor ceil rint trunc exp exp2
    expm1 sin cos tan arctan sinh cosh tanh arcsinh deg2rad radians rad2deg degrees isnan isinf
    isfinite signbit logical_not sqrt log log2 log10 log1p arcsin arccos arctanh sinc round around
    real copy isposinf isneginf zeros_like ones_like
""")
BINARY = words("""
    add subtract multiply divide copysign less less_equal equal greater greater_equal not_equal fmod
    remainder logaddexp logaddexp2 hypot maximum minimum fmax fmin arctan2 power float_power
    logical_and logical_or logical_xor isclose
""")
REDUCTIONS = words("""
    sum mean max min amax amin var std ptp count_nonzero average
""")
AXES = lines("""
    x, 1
    x, axis=0, keepdims=True
    x
    v
    seq, axis=1, keepdims=True
    seq, axis=(0, -1)
    img, axis=1
    img, axis=(2, 3), keepdims=True
    img, axis=(0, 2, 3)
    img, axis=(-1, 1)
    ties, axis=1
    w, axis=0
    ker, axis=(1, 3), keepdims=True
    np.sin(w) * b, axis=-1
    s
""")

# After "::" stands PyTorch's spelling, where it has another.
MIXED_CASES = lines("""
    -x, +x, abs(x), 2 ** x, abs(x) ** b, np.arccosh(1 + abs(x)), np.any(ties, 1), np.all(ties, 0)
    x % b, 1.5 % x, c % seq :: x % b, torch.full_like(x, 1.5) % x, c % seq
    x // b, 1.5 // x, np.floor_divide(ties, 2) :: 0 * x, 0 * x, 0 * ties
    divmod(x, 0.3), np.divmod(x, y) :: 0 * x, x % 0.3, 0 * x, x % y
    (x > 0) & (y > 0), (x > 0) | (b > 0), (x > 0) ^ True, ~(x > 0), np.invert(x > 0)
    np.bitwise_and(x > 0, y > 0), np.bitwise_or(x > 0, y > 0), np.bitwise_xor(x > 0, c > 0)
    (x > 0) + (y > 0), (x > 0) * (y > 0), (x > 0) * y + 1, (x > 0).astype(float) + (y > 0)
    x + col, col * b, v[:, None] * c, s * img, img * b[:3, None, None], img + b[:5],
        seq * x[:, None]
    img * img[:, :1], img / (2 + mat[:, 0, :, None, None] ** 2), img * ker[0], seq - w[:4]
    w * b, w + w.T[:5, :1], np.exp(s), ker * w[:4, :5], x - x.mean(0)
    x / x.shape[0], x * x.size, x * x.ndim, x * np.ones(6, x.dtype) :: x / 13, x * 78, x * 2, x
    x * [1, 2, 3, 4, 5, 6], x * np.float32(2), x + True :: x * torch.arange(1, 7), x * 2, x + 1
    np.cbrt(x) :: x.sign() * abs(x) ** (1 / 3)
    np.heaviside(ties, y) :: torch.where(ties == 0, y, 1.0 * (ties > 0))
    np.modf(3 * x) :: (3 * x).frac(), (3 * x).trunc()
    special.erf(x), special.expit(x), special.log_expit(30 * x)
        :: x.erf(), x.sigmoid(), torch.nn.functional.logsigmoid(30 * x)
    special.logit(special.expit(x)), special.expm1(x) :: x.sigmoid().logit(), x.expm1()
    special.xlogy(x, abs(y)), special.xlog1py(x, abs(y))
        :: x.xlogy(abs(y)), torch.special.xlog1py(x, abs(y))
    np.sinc(x / 10), np.sinc(x * 10), np.round(x, 2), np.round(100 * x, -1), x.round(1)
    np.where(x > 0, x, y), np.where(ties, 1, b), np.where(c > 0, seq, 0.5), np.where(col > 0, x, s)
        :: torch.where(x > 0, x, y), torch.where(ties != 0, 1, b), torch.where(c > 0, seq, 0.5),
        torch.where(col > 0, x, s)
    np.select([x > 1, x > 0], [y, x**2], -x) :: torch.where(x > 1, y, torch.where(x > 0, x**2, -x))
    np.clip(ties, -1, 1), np.clip(x, None, 0.5), np.clip(x, y, b), x.clip(0),
        np.clip(x, min=-1, max=s)
    np.nan_to_num(odd, nan=3, posinf=4, neginf=-5)
    np.nansum(np.where(x > 1, np.nan, x), 1), np.nanmean(np.where(x > 1, np.nan, x), axis=0)
        :: torch.where(x > 1, torch.nan, x).nansum(1), torch.where(x > 1, torch.nan, x).nanmean(0)
    np.polyval([2, 0, -1], x), np.polyval(b[:3], seq), np.polyval([s, 1], x), np.polyval([3], v)
        :: 2 * x**2 - 1, b[0] * seq**2 + b[1] * seq + b[2], s * x + 1, 0 * v
    (3 * x).astype(int), np.astype(ties, bool), x.astype(np.float64), x.copy()
        :: x.trunc(), ties != 0, x, x
    np.full_like(x, 2.5), np.full_like(img, 2.5, int), np.zeros_like(w) + w
    np.full_like(x, c), np.full_like(x, s) :: c.expand(x.shape), s.expand(x.shape)
    x * np.ndim(img), x * np.shape(img)[1], x * np.size(img), x * np.size(seq, 1), x * len(w)
        :: x * 4, x * 3, x * 780, x * 4, x * 5
    x.sum(1), x.mean(axis=0), x.max(1), x.min(), x.var(1), x.std(), (x > 0).any(1), (x > 0).all(0)
    np.var(x, 1, ddof=1), np.std(img, (0, 2, 3), ddof=1), np.var(w, ddof=2), np.var(v, ddof=1)
    np.prod(ties, 1), seq.prod(axis=1), np.prod(img, 3, keepdims=True), np.prod(w)
    np.prod(img, (1, 3)) :: img.prod(3).prod(1)
    np.average(x, 1, abs(b)), np.average(x, weights=abs(y)), np.average(x, 0, abs(v), keepdims=True)
    np.average(img, (3, 2), abs(w[:, :4]))
        :: (img * abs(w[:, :4]).T).sum((2, 3)) / abs(w[:, :4]).sum()
    np.linalg.norm(x), np.linalg.norm(img, axis=(2, 3)), np.linalg.norm(w, "fro"),
        np.linalg.norm(b, 1)
    np.linalg.norm(x, -1.5, 1), np.linalg.norm(img, axis=1, keepdims=True)
    np.linalg.vector_norm(img, axis=(1, 3), ord=3) :: torch.linalg.vector_norm(img, 3, (1, 3))
    np.argmax(ties, 1), np.argmin(ties, axis=-1), img.argmax(1), img.argmin(2, keepdims=True)
    np.argmax(w), np.argmin(w, keepdims=True), np.argmax(w, 0), np.argmax(b)
    np.cumsum(x, 1), img.cumsum(axis=1), np.cumsum(w), np.cumsum(w, 0), np.cumprod(ties, 1)
    np.diff(x), np.diff(img, 2, axis=2), np.diff(w, axis=0), np.diff(x, 0)
    np.trapezoid(x, dx=0.1), np.trapezoid(x, y), np.trapezoid(seq, c[:4], axis=1)
        :: torch.trapezoid(x, dx=0.1), torch.trapezoid(x, y), torch.trapezoid(seq, c[:4], dim=1)
    np.trace(mat, 0, 1, 2), np.trace(w, 1), np.diagonal(img, -1, 3, 1), np.diag(w), np.diag(b, -2)
    np.linalg.trace(mat) :: mat.diagonal(0, 1, 2).sum(1)
    np.tril(mat), np.triu(img, 1), np.tril(w, -1), x @ np.triu(sq)
    x.reshape(-1, 2, 3), img.reshape(img.shape[0], -1), np.reshape(seq, (-1, 2, 2, 6)),
        w.reshape(3, -1)
    col.reshape(-1), col.ravel(), w.flatten(), np.ravel(ker), v.reshape(-1, 1, 1), s.reshape(1, 1)
    img.transpose(0, 2, 3, 1), np.transpose(seq, (0, 2, 1)), w.T, ker.T, ker.transpose((1, 0, 3, 2))
    img.swapaxes(1, 3), np.swapaxes(ker, 0, -1), np.moveaxis(img, 1, -1),
        np.moveaxis(ker, (0, 1), (3, 0))
    np.matrix_transpose(seq), np.linalg.matrix_transpose(w) :: seq.mT, w.mT
    np.expand_dims(x, 1), np.expand_dims(seq, (1, -1)), col.squeeze(), np.squeeze(img[:, :1], 1)
    np.atleast_1d(s), np.atleast_2d(b), np.atleast_3d(x), np.atleast_3d(b), np.atleast_2d(x, s)
    np.broadcast_to(b, x.shape), np.broadcast_to(col, (x.shape[0], 3)), np.broadcast_to(b, (2, 6))
    np.broadcast_arrays(col, b), np.broadcast_arrays(img, s)
    np.concatenate([x, col, y], 1), np.concatenate([img, img[:, :1]], axis=1),
        np.concatenate([w, sq])
    np.concatenate([img, -img], -1), np.concatenate([seq, x[:, None]], 1),
        np.concatenate([w, b], None)
    np.stack([x, y], 1), np.stack([v, v**2], -1), np.stack([img, -img], 2), np.stack([b, c])
    np.stack(w, 1), np.concatenate(ker, 1), np.hstack(w)
        :: w.T, torch.cat(list(ker), 1), w.flatten()
    np.hstack([x, col]), np.hstack([b, s]), np.vstack([w, b]), np.dstack([x, y]),
        np.column_stack([v, x])
    np.append(x, col, 1), np.append(w, s)
    np.split(x, 3, 1), np.split(img, [1, 3], axis=-1), np.array_split(x, 4, 1), np.split(w, [2])
    np.hsplit(x, 2), np.hsplit(b, [1]), np.vsplit(sq, 3), np.dsplit(img, 2)
    np.unstack(mat, axis=1), tuple(w) :: mat.unbind(1), tuple(w)
    np.flip(x, 1), np.flip(img, (1, 3)), np.flip(w), np.fliplr(seq), np.flipud(w)
    np.rot90(img, axes=(2, 3)), np.rot90(img, -1, (2, 3)), np.rot90(w, 2), np.rot90(seq, 4, (1, 2))
    np.roll(x, 2, 1), np.roll(img, (1, -2), (2, 3)), np.roll(img, 1, (1, 2)), np.roll(w, 4)
    np.repeat(x, 2, 1), img.repeat(2, axis=2).repeat(2, axis=3), np.repeat(w, 2),
        np.repeat(mat, [2, 0, 1], 2)
    np.tile(x, 2), np.tile(img, (1, 2, 1, 2)), np.tile(b, (2, 2)), np.tile(col, (1, 3))
    np.delete(x, [1, -1], 1), np.delete(w, 2, 0) :: x[:, [0, 2, 3, 4]], w[[0, 1, 3, 4]]
    np.take(x, [4, 0, 0], 1), np.take(img, 2, axis=-1), np.take(w, [[0, 7], [29, -1]])
    np.take(w, ids.astype(int), 0), w[ids.astype(int)] :: w[ids.long()], w[ids.long()]
    np.take_along_axis(x, ids.astype(int), 1), np.take_along_axis(seq, seq.argmax(1)[:, None], 1)
        :: x.gather(1, ids.long()), seq.amax(1, keepdim=True)
    np.take_along_axis(x, np.array([[0, -1]]), 1), np.take_along_axis(w, w.argmin(0)[None], 0)
        :: x[:, [0, 5]], w.amin(0, keepdim=True)
    np.pad(x, ((0, 0), (2, 1))), np.pad(w, 1, constant_values=3)
        :: pad(x, (2, 1)), pad(w, (1, 1, 1, 1), value=3)
    np.pad(img, ((0, 0), (0, 0), (2, 2), (0, 2)), constant_values=(5, 6)) :: pad(img, (0, 2, 2, 2))
    [np.pad(img, ((0, 0), (0, 0), (2, 1), (1, 3)), m) for m in ("edge", "reflect", "wrap")]
        :: [pad(img, (1, 3, 2, 1), m) for m in ("replicate", "reflect", "circular")]
    np.pad(x, ((0, 0), (2, 1)), "symmetric") :: x[:, [1, 0, 0, 1, 2, 3, 4, 5, 5]]
    x[:, 2], x[:, -1], x[:, 1:4], x[:, ::2], x[:, 4:99], x[..., -2:], x[:], x[...],
        x[:, np.int64(1)]
    x[:, ::-1], x[:, 4:0:-2], w[::-1, ::-2] :: x.flip(1), x[:, [4, 2]], w.flip(0)[:, [5, 3, 1]]
    x[:, None], x[..., None], v[:, None, None], seq[:, None, 1, ..., None], b[None], s[None], s[()]
    x[:, [3, 3, -1]], x[:, np.array([[0, 1], [5, 1]])], x[:, (1, 2)], x[:, [True, False] * 3]
    img[:, 1], img[:, :, 1:3, ::2], img[..., 0], img[:, 0, 1, 2], img[:, [2, 0]],
        img[:, :, 1, [4, 0]]
    seq[:, 0], seq[:, -1, :3], seq[:, [1, 1], 2], seq[:, 1:][:, :, [0, 5]], seq[..., 2:4]
    w[1], w[1:3], w[:, 2], w[2, 3], w[[4, 0]], b[3], ker[1, :, 2], np.tanh(w)[1:, ::3], w[-1][None]
    x @ w.T, x @ sq, x @ b, x @ cm, x @ c, seq @ w.T, seq @ b, img @ w, np.matmul(x, sq.T)
    mat @ mat, seq @ seq.swapaxes(1, 2), w[:, :4] @ seq, cm @ seq, b[:4] @ seq,
        img @ img.swapaxes(2, 3)
    w @ sq, w @ b, b @ sq, b @ b, np.tanh(w) @ sq, x @ np.tanh(sq), w @ np.tanh(sq),
        mat[:, None] @ img[..., :3, :]
    np.dot(x, sq), x.dot(b), np.dot(s, x), np.dot(seq, w.T), np.inner(x, w), np.inner(b, c)
    np.dot(x[:, :4], ker) :: torch.tensordot(x[:, :4], ker, ([1], [2]))
    np.linalg.matmul(x, sq), np.linalg.tensordot(x, sq, axes=1) :: x @ sq, x @ sq
    np.outer(v, b), np.outer(w, c), np.outer(col, s) :: v.outer(b), w.flatten().outer(c), col * s
    np.cross(x[:, :3], y[:, 3:]), np.cross(mat, b[:3]), np.cross(img, img**2, axis=1)
        :: x[:, :3].cross(y[:, 3:], 1), mat.cross(b[None, None, :3], 2), img.cross(img**2, 1)
    np.linalg.cross(x[:, :3], y[:, :3]) :: torch.linalg.cross(x[:, :3], y[:, :3])
    np.vecdot(x, y), np.vecdot(seq, b), np.linalg.vecdot(img, img**2, axis=1)
        :: (x * y).sum(1), seq @ b, (img**3).sum(1)
    np.matvec(w, x), np.matvec(seq, x), np.vecmat(x, sq), np.vecmat(x[:, :4], seq)
        :: x @ w.T, (seq @ x[..., None])[..., 0], x @ sq, (x[:, None, :4] @ seq)[:, 0]
    np.tensordot(x, sq, 1), np.tensordot(img, ker, ((1, 2), (1, 2))), np.tensordot(x, b, 0),
        np.tensordot(x, y, (0, 0))
    np.einsum("bi,bi->b", x, y), np.einsum("bi,bj->bij", x, y), np.einsum("bi,bj->ij", x, y)
    np.einsum("bi,oi->bo", x, w), np.einsum("oi,bti->bto", w, seq),
        np.einsum("bchw,cd->bdhw", img, cm[:3])
    np.einsum("btd,bsd->bts", seq, seq), np.einsum("bi,ij,bj->b", x, sq, y, optimize=True)
    np.einsum("bii->bi", mat), np.einsum("bii", mat), np.einsum("ij->ji", w),
        np.einsum("bchw->bc", img)
    np.einsum("...i,...i", seq, b), np.einsum("...i,oi->...o", seq, w),
        np.einsum("b...,b->b...", img, v)
    np.einsum("ij,jk", w, sq), np.einsum("bchw,ochw->bo", img, ker), np.einsum(",b i->b i", s, x)
    np.einsum("bi,bi->bi", x, col), np.einsum("bi,oi->b", x, w), np.einsum("bi,oi->boi", x, w)
""")
CASES = [
    *(f"np.{name}({each})" for name in UNARY for each in ("x", "ties")),
    *(f"np.{name}({pair})" for name in BINARY for pair in ("x, y", "ties, ties[:, ::-1]")),
    *(f"np.{name}({axes})" for name in REDUCTIONS for axes in AXES),
    *(f"x {sign} b, 1.5 {sign} x, c {sign} seq" for sign in words("+ - * / < <= > >= == !=")),
    *(f"x ** {n}, ties ** {n}" for n in (0, 1, 2, 3, 7, 16, 17, -1, -2, -5, 0.5, -0.5, 1.5)),
    *(f"np.linalg.norm(ties, {n}, 1)" for n in (None, 0, 0.5, 1, 2, 3, "np.inf", "-np.inf")),
    *MIXED_CASES,
]


# Infinities, NaN and signed zeros; and comparisons, which NumPy adds by "or".
VALUES_ONLY = [
    *(f"np.{name}(odd)" for name in (*UNARY, "cbrt", "modf", "arccosh")),
    *(f"np.{name}(odd, even)" for name in (*BINARY, "heaviside", "divmod", "floor_divide")),
    *(
        f"np.{name}(np.stack([odd, even], 1), axis=1)"
        for name in (*REDUCTIONS, "argmax", "argmin", "prod", "any", "all")
    ),
    *(f"special.{name}(odd)" for name in ("erf", "expit", "log_expit", "logit")),
    *(f"special.{name}(odd, even)" for name in ("xlogy", "xlog1py")),
    *lines("""
    np.nansum(odd, 1), np.clip(odd, -1, 1), np.where(odd, 1, 2), odd.astype(bool),
        np.tril(odd[:, None])
    np.take_along_axis(odd, ids.astype(int), 1), [odd**n for n in (0, 1, 2, 3, -1, -2, 1.5)]
    np.linalg.norm(ties, -1, 1), np.floor(np.log10(10 ** abs(ids))), np.floor(np.log2(8**ids))
    np.any(img > 2, (0, 2)), np.all(ker > -1, (1, 3), keepdims=True)
    np.round(123 * x, -1) % 10, np.take(x, [True, False], 1), special.logit(0.5 + 1e-9 * x) * 1e9
    np.maximum(x > 0, y > 0) + (x > 1), np.minimum(x > 0, y > 0) | (x > 1), abs(x > 0) + (y > 0)
    (x > 0).max(1) + (v > 0), (x > -1).min(1) | (v > 0), (x > 0).sum(1) + (v > 0)
    ~np.zeros_like(x > 0), np.full_like(x > 0, 3), np.diff(x > 0), ~np.pad(x > 0, ((0, 0), (1, 0)))
    (x > 0) ** 1 + (y > 0), (col > 0).cumsum(1) + (y > 0), (col > 0).prod(1) + (v > 0)
    """),
]

# After "::" stand words of the message.
REFUSED = lines("""
    np.sort(x) :: np.sort cannot be traced
    np.linalg.inv(mat) :: np.linalg.inv cannot be traced
    np.fft.fft(x) :: np.fft.fft cannot be traced
    np.nextafter(x, y) :: np.nextafter cannot be traced
    special.gammaln(x) :: gammaln cannot be traced
    special.logsumexp(x, axis=1) :: batch
    np.add.at(x, 0, 1) :: np.add.at cannot be traced
    np.exp(x, where=x > 0) :: with where=
    np.exp(x, out=np.zeros(6)) :: cannot be written into
    np.sum(x, 1, initial=2) :: cannot be traced with those arguments
    np.where(x > 0) :: cannot be traced with those arguments
    np.take(cm, ids, 0) :: no values
    np.asarray(x) :: no values
    np.array([v, v]) :: no values
    float(v) :: no values
    x if x.sum() > 0 else y :: use np.where
    max(v, 0) :: np.maximum
    np.zeros(x.shape) :: np.zeros_like
    len(x) :: use x.shape
    list(x) :: rows are the batch
    x.tolist() :: has no tolist
    x & y :: take comparisons
    x << 1 :: cannot be traced
    x + "1" :: str
    x * 1j :: complex
    x.astype(complex) :: real numbers
    x + w :: do not broadcast
    x + v :: do not broadcast
    x.T :: batch not first
    x[None] :: batch not first
    x.reshape(-1) :: the batch stays
    x.reshape(-1, 3) :: the batch stays
    x[0] :: batch
    x[1:] :: batch
    x[::-1] :: batch
    x[:, 6] :: outside axis 1
    x[:, [0, -7]] :: outside axis 1
    x[:, 3:3] :: empty
    x[:, 0, 0] :: too many indices
    x[:, 1.0] :: whole number
    x[x > 0] :: np.where
    x[:, ids] :: np.where
    img[:, [0, 1], [1, 2]] :: one list at a time
    img[:, 0, :, [1, 2]] :: one list at a time
    w[ids + 1] :: whole number from 0 to 4
    x.sum(2) :: no axis 2
    x.sum((1, 1)) :: not distinct
    x.squeeze(1) :: size 1
    x @ y :: no common axis
    x @ w :: 5 features
    np.cumsum(x) :: needs an axis
    np.argmax(x) :: needs an axis
    np.roll(x, 1) :: needs an axis
    np.concatenate([x, y], None) :: needs an axis
    np.cumsum(x, 0) :: along the batch
    np.prod(x) :: along the batch
    np.flip(x) :: along the batch
    np.pad(x, 1) :: along the batch
    np.tile(x, (2, 1)) :: along the batch
    np.concatenate([x, y]) :: batch
    np.stack([x, y]) :: batch not first
    np.tile(b, (x.shape[0], 1)) :: np.broadcast_to
    np.repeat(w, x.shape[0], 0) :: np.broadcast_to
    np.pad(w, -1) :: at least 0
    np.pad(w, 1, "mean") :: mode='mean'
    np.split(x, 4, 1) :: equal division
    np.split(x, [4, 2], 1) :: rising order
    np.diff(x, -1) :: at least 0
    np.moveaxis(img, (1, 2), (3, 3)) :: distinct destination
    np.rot90(img, 1, (3, -1)) :: different axes
    np.diag(img) :: a vector or a matrix
    np.select([x > 0], [x, y]) :: as many choices
    np.polyval(x, y) :: one vector
    np.average(x, weights=b) :: fit neither
    np.linalg.norm(mat, "nuc", (1, 2)) :: not 'nuc'
    np.linalg.norm(w, 2) :: one axis
    np.take_along_axis(x, v, 1) :: as many axes
    np.take_along_axis(x, ids + 2, 1) :: whole number from 0 to 5
    np.vecdot(x, col) :: no common last axis
    np.outer(x, y) :: np.einsum
    np.cross(x, y) :: three values
    np.inner(x, y) :: every row of the batch
    np.tensordot(x, w, 1) :: do not fit
    np.einsum("ai,bi->ab", x, y) :: every row of the batch
    np.einsum("bi->ib", x) :: batch not first
    np.einsum("bi,bi->b", x) :: 2 operands
    np.einsum("bij->b", x) :: do not fit
    np.einsum("bi->bj", x) :: distinct labels
    np.einsum("...i->i", x) :: distinct labels
    np.einsum("b1->b", x) :: letters
    np.einsum("bii->b", seq) :: differ in size
    np.einsum("bi,io->bo", x, w) :: do not broadcast
    np.einsum(x, [0, 1]) :: as a string
""")
