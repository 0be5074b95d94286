"""Each pass on a graph of a few lines, before and after, and on one that it has to leave alone."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.planner.passes.printed import around, assert_keeps, assert_rewrites, f32, i32


def masked_in_a_loop(x):
    mask = (x > 0).astype(x.dtype)
    return lax.scan(lambda y, _: (y * mask, None), x, length=3)[0]


def set_at(grid, at, values):
    return lax.scatter(grid, at, values, lax.ScatterDimensionNumbers((), (0,), (0,)), mode="clip")


def test_dead_ops_and_carries_are_dropped():
    assert_rewrites(
        around(
            "prune",
            lambda x: lax.scan(lambda c, _: ((-c[0], jnp.sin(c[1])), None), (x, x), length=3)[0][0],
            f32(64),
        ),
        """
        (%0: f32[64])
        %1: f32[64], %2: f32[64] = scan[carries=2, length=3] %0 %0
          (%3: f32[64], %4: f32[64])
          %5: f32[64] = neg %3
          %6: f32[64] = sin %4
          return %5 %6
        return %1
        """,
        """
        (%0: f32[64])
        %1: f32[64] = scan[carries=1, length=3] %0
          (%2: f32[64])
          %3: f32[64] = neg %2
          return %3
        return %1
        """,
    )


def test_equal_ops_are_shared():
    assert_rewrites(
        around("share_common_ops", lambda x: jnp.sin(x) + jnp.sin(x), f32(64)),
        """
        (%0: f32[64])
        %1: f32[64] = sin %0
        %2: f32[64] = sin %0
        %3: f32[64] = add %1 %2
        return %3
        """,
        """
        (%0: f32[64])
        %1: f32[64] = sin %0
        %2: f32[64] = add %1 %1
        return %2
        """,
    )


def test_constants_are_folded():
    assert_rewrites(
        around("fold_constants", lambda x: x * (lax.iota(np.int32, 2) + 1)[None], i32(64, 2)),
        """
        (%0: i32[64,2])
        %1: i32[2] = iota
        %2: i32[] = constant[1]
        %3: i32[2] = add %1 %2
        %4: i32[1,2] = reshape %3
        %5: i32[64,2] = mul %0 %4
        return %5
        """,
        """
        (%0: i32[64,2])
        %1: i32[1,2] = constant[[[1, 2]]]
        %2: i32[64,2] = mul %0 %1
        return %2
        """,
    )


def test_only_exact_functions_are_folded():
    assert_keeps(around("fold_constants", lambda x: x * jnp.sin(np.float32(2)), f32(64)))


def test_shapes_are_merged():
    assert_rewrites(
        around("merge_shapes", lambda x: x.T.T.reshape(32).reshape(2, 16), f32(4, 8)),
        """
        (%0: f32[4,8])
        %1: f32[8,4] = transpose[permutation=(1, 0)] %0
        %2: f32[4,8] = transpose[permutation=(1, 0)] %1
        %3: f32[32] = reshape %2
        %4: f32[2,16] = reshape %3
        return %4
        """,
        """
        (%0: f32[4,8])
        %1: f32[2,16] = reshape %0
        return %1
        """,
    )


def test_a_roll_becomes_one_move():
    assert_rewrites(
        around("merge_moves", lambda x: jnp.roll(x, 1), f32(64)),
        """
        (%0: f32[64])
        %1: f32[1] = move[axis=0: 1 of 0 from 63 to 0] %0
        %2: f32[63] = move[axis=0: 63 of 0 from 0 to 0] %0
        %3: f32[64] = move[axis=0: 1 of 0 from 0 to 0; 63 of 1 from 0 to 1] %1 %2
        return %3
        """,
        """
        (%0: f32[64])
        %1: f32[64] = move[axis=0: 1 of 0 from 63 to 0; 63 of 0 from 0 to 1] %0
        return %1
        """,
    )


def test_an_fft_stays_in_place():
    assert_rewrites(
        around("fft_in_place", lambda x: jnp.fft.rfft(x, axis=0), f32(8, 6)),
        """
        (%0: f32[8,6])
        %1: f32[6,8] = transpose[permutation=(1, 0)] %0
        %2: c64[6,5] = rfft[1] %1
        %3: c64[5,6] = transpose[permutation=(1, 0)] %2
        return %3
        """,
        """
        (%0: f32[8,6])
        %1: c64[5,6] = rfft[0] %0
        %2: c64[6,5] = transpose[permutation=(1, 0)] %1
        %3: c64[5,6] = transpose[permutation=(1, 0)] %2
        return %3
        """,
    )


def test_a_product_with_a_mask_selects():
    assert_rewrites(
        around("mask_products", lambda x: x * (x > 0), f32(64)),
        """
        (%0: f32[64])
        %1: f32[] = constant[0.0]
        %2: bool[64] = gt %0 %1
        %3: f32[64] = convert_element_type %2
        %4: f32[64] = mul %0 %3
        return %4
        """,
        """
        (%0: f32[64])
        %1: f32[] = constant[0.0]
        %2: bool[64] = gt %0 %1
        %3: f32[64] = broadcast[axes=()] %1
        %4: f32[64] = select_n %2 %3 %0
        return %4
        """,
    )


def test_a_mask_from_outside_a_loop_stays_a_factor():
    assert_keeps(around("mask_products", masked_in_a_loop, f32(64)))


def test_picked_components_become_a_move():
    assert_rewrites(
        around("static_indexing", lambda x: x[:, np.array([2, 0])], f32(64, 3)),
        """
        (%0: f32[64,3])
        %1: i32[1,2] = constant[[[2, 0]]]
        %2: f32[64,2] = take[0, *] %0 %1
        return %2
        """,
        """
        (%0: f32[64,3])
        %1: f32[64,2] = move[axis=1: 1 of 0 from 2 to 0; 1 of 0 from 0 to 1] %0
        return %1
        """,
    )


def test_a_component_that_is_set_twice_stays_a_put():
    assert_keeps(around("static_indexing", lambda x: x.at[:, np.array([1, 1])].set(x[:, :2]), f32(64, 3)))


def test_a_scan_of_one_iteration_becomes_its_body():
    assert_rewrites(
        around("simplify_scans", lambda x: lax.map(jnp.sin, x), f32(1, 64)),
        """
        (%0: f32[1,64])
        %1: f32[1,64] = scan[carries=0, length=1] %0
          (%2: f32[64])
          %3: f32[64] = sin %2
          return %3
        return %1
        """,
        """
        (%0: f32[1,64])
        %1: f32[64] = reshape %0
        %2: f32[64] = sin %1
        %3: f32[1,64] = reshape %2
        return %3
        """,
    )


def test_chunks_are_joined():
    assert_rewrites(
        around("unchunk", lambda x: lax.map(jnp.sin, x), f32(4, 64)),
        """
        (%0: f32[4,64])
        %1: f32[4,64] = scan[carries=0, length=4] %0
          (%2: f32[64])
          %3: f32[64] = sin %2
          return %3
        return %1
        """,
        """
        (%0: f32[4,64])
        %1: f32[256] = reshape %0
        %2: f32[256] = sin %1
        %3: f32[4,64] = reshape %2
        return %3
        """,
    )


def test_sums_of_chunks_are_added_in_double_precision():
    assert_rewrites(
        around("unchunk", lambda x: lax.scan(lambda c, x: (c + x.sum(), None), np.float32(0), x)[0], f32(4, 64)),
        """
        (%0: f32[4,64])
        %1: f32[] = constant[0.0]
        %2: f32[] = scan[carries=1, length=4] %1 %0
          (%3: f32[], %4: f32[64])
          %5: f32[] = reduce[how=sum, axes=(0,)] %4
          %6: f32[] = add %3 %5
          return %6
        return %2
        """,
        """
        (%0: f32[4,64])
        %1: f32[] = constant[0.0]
        %2: f32[256] = reshape %0
        %3: f64[256] = convert_element_type %2
        %4: f64[] = reduce[how=sum, axes=(0,)] %3
        %5: f32[] = convert_element_type %4
        %6: f32[] = add %1 %5
        return %6
        """,
    )


def test_chunks_that_depend_on_each_other_stay():
    assert_keeps(
        around("unchunk", lambda x: lax.scan(lambda c, x: (c * x.sum(), None), np.float32(1), x)[0], f32(4, 64))
    )


def test_a_map_over_particles_is_done_at_once():
    assert_rewrites(
        around("split_maps", lambda x: lax.map(lambda p: p * p.sum(), x), f32(64, 3)),
        """
        (%0: f32[64,3])
        %1: f32[64,3] = scan[carries=0, length=64] %0
          (%2: f32[3])
          %3: f32[] = reduce[how=sum, axes=(0,)] %2
          %4: f32[3] = mul %2 %3
          return %4
        return %1
        """,
        """
        (%0: f32[64,3])
        %1: f32[64] = reduce[how=sum, axes=(1,)] %0
        %2: f32[64,1] = reshape %1
        %3: f32[64,3] = mul %0 %2
        return %3
        """,
    )


def test_a_loop_in_a_map_stays_a_loop_on_each_device():
    assert_rewrites(
        around("split_maps", lambda x: lax.map(lambda m: lax.while_loop(lambda c: c < 1, jnp.exp, m), x), f32(64)),
        """
        (%0: f32[64])
        %1: f32[64] = scan[carries=0, length=64] %0
          (%2: f32[])
          %3: f32[] = while %2
          return %3
        return %1
        """,
        """
        (%0: f32[64])
        %1: f32[64] = map[while] %0
        return %1
        """,
    )


def test_a_gradients_pads_become_one_move():
    assert_rewrites(
        around("merge_gradient_sums", jax.grad(lambda x: jnp.sin(x[:24]).sum() + jnp.exp(x[24:]).sum()), f32(64)),
        """
        (%0: f32[64])
        %1: f32[24] = move[axis=0: 24 of 0 from 0 to 0] %0
        %2: f32[24] = cos %1
        %3: f32[40] = move[axis=0: 40 of 0 from 24 to 0] %0
        %4: f32[40] = exp %3
        %5: f32[] = constant[1.0]
        %6: f32[40] = broadcast[axes=()] %5
        %7: f32[40] = mul %6 %4
        %8: f32[] = constant[0.0]
        %9: f32[64] = move[axis=0: 40 of 0 from 0 to 24] %7 %8
        %10: f32[24] = broadcast[axes=()] %5
        %11: f32[24] = mul %10 %2
        %12: f32[64] = move[axis=0: 24 of 0 from 0 to 0] %11 %8
        %13: f32[64] = add_any %9 %12
        return %13
        """,
        """
        (%0: f32[64])
        %1: f32[24] = move[axis=0: 24 of 0 from 0 to 0] %0
        %2: f32[24] = cos %1
        %3: f32[40] = move[axis=0: 40 of 0 from 24 to 0] %0
        %4: f32[40] = exp %3
        %5: f32[] = constant[1.0]
        %6: f32[40] = broadcast[axes=()] %5
        %7: f32[40] = mul %6 %4
        %8: f32[24] = broadcast[axes=()] %5
        %9: f32[24] = mul %8 %2
        %10: f32[64] = move[axis=0: 24 of 0 from 0 to 0; 40 of 1 from 0 to 24] %9 %7
        return %10
        """,
    )


def test_pieces_are_joined():
    assert_rewrites(
        around("join_pieces", lambda x: jnp.concatenate([jnp.sin(x[:24]), jnp.sin(x[24:])]), f32(64)),
        """
        (%0: f32[64])
        %1: f32[24] = move[axis=0: 24 of 0 from 0 to 0] %0
        %2: f32[24] = sin %1
        %3: f32[40] = move[axis=0: 40 of 0 from 24 to 0] %0
        %4: f32[40] = sin %3
        %5: f32[64] = move[axis=0: 24 of 0 from 0 to 0; 40 of 1 from 0 to 24] %2 %4
        return %5
        """,
        """
        (%0: f32[64])
        %1: f32[64] = sin %0
        return %1
        """,
    )


def test_pieces_that_differ_stay_apart():
    assert_keeps(around("join_pieces", lambda x: jnp.concatenate([jnp.sin(x[:24]), jnp.cos(x[24:])]), f32(64)))


def test_a_slice_reads_from_the_pieces():
    assert_rewrites(
        around("split_concatenations", lambda x, y: jnp.concatenate([x, y])[70:], f32(64), f32(64)),
        """
        (%0: f32[64], %1: f32[64])
        %2: f32[128] = move[axis=0: 64 of 0 from 0 to 0; 64 of 1 from 0 to 64] %0 %1
        %3: f32[58] = move[axis=0: 58 of 0 from 70 to 0] %2
        return %3
        """,
        """
        (%0: f32[64], %1: f32[64])
        %2: f32[58] = move[axis=0: 58 of 0 from 6 to 0] %1
        return %2
        """,
    )


def test_a_long_set_into_a_small_table_finds_its_last_writes():
    assert_rewrites(
        around("last_write_wins", set_at, f32(8), i32(64, 1), f32(64)),
        """
        (%0: f32[8], %1: i32[64,1], %2: f32[64])
        %3: i32[64] = reshape %1
        %4: bool[1] = constant[[True]]
        %5: i32[] = constant[0]
        %6: i32[] = constant[7]
        %7: i32[64] = clamp %5 %3 %6
        %8: f32[8] = put[*; set] %0 %7 %4 %2
        return %8
        """,
        """
        (%0: f32[8], %1: i32[64,1], %2: f32[64])
        %3: i32[64] = reshape %1
        %4: bool[1] = constant[[True]]
        %5: i32[] = constant[0]
        %6: i32[] = constant[7]
        %7: i32[64] = clamp %5 %3 %6
        %8: i32[64] = broadcast[axes=()] %5
        %9: i32[] = constant[64]
        %10: i32[64] = mul %8 %9
        %11: i32[64] = iota
        %12: i32[64] = add %10 %11
        %13: i32[8] = constant[[-1, -1, -1, -1, -1, -1, -1, -1]]
        %14: i32[8] = put[*; max] %13 %7 %4 %12
        %15: i32[64] = take[*] %14 %7
        %16: bool[64] = eq %15 %12
        %17: bool[64] = and %4 %16
        %18: bool[8] = ge %14 %5
        %19: u32[8] = bitcast_convert_type %0
        %20: u32[64] = bitcast_convert_type %2
        %21: u32[8] = constant[[0, 0, 0, 0, 0, 0, 0, 0]]
        %22: u32[8] = select_n %18 %19 %21
        %23: u32[8] = put[*; sum] %22 %7 %17 %20
        %24: f32[8] = bitcast_convert_type %23
        return %24
        """,
    )


def test_components_are_reduced_first():
    assert_rewrites(
        around("reduce_components_first", jnp.sum, f32(64, 3)),
        """
        (%0: f32[64,3])
        %1: f32[] = reduce[how=sum, axes=(0, 1)] %0
        return %1
        """,
        """
        (%0: f32[64,3])
        %1: f32[64] = reduce[how=sum, axes=(1,)] %0
        %2: f32[] = reduce[how=sum, axes=(0,)] %1
        return %2
        """,
    )


def test_transforms_are_delegated():
    assert_rewrites(
        around("delegate_ffts", jnp.fft.rfftn, f32(8, 8, 8), fft="jaxdecomp"),
        """
        (%0: f32[8,8,8])
        %1: c64[8,8,5] = rfft[0, 1, 2] %0
        return %1
        """,
        """
        (%0: f32[8,8,8])
        %1: c64[8,8,8] = convert_element_type %0
        %2: c64[8,8,8] = pfft3d %1
        %3: c64[8,8,8] = transpose[permutation=(2, 0, 1)] %2
        %4: c64[8,8,5] = move[axis=2: 5 of 0 from 0 to 0] %3
        return %4
        """,
    )


def test_complex_transforms_of_real_data_become_real():
    assert_rewrites(
        around("use_real_ffts", lambda x: jnp.fft.ifft(jnp.exp(jnp.fft.fft(x))).real, f32(64)),
        """
        (%0: f32[64])
        %1: c64[64] = convert_element_type %0
        %2: c64[64] = fft[0] %1
        %3: c64[64] = exp %2
        %4: c64[64] = ifft[0] %3
        %5: f32[64] = real %4
        return %5
        """,
        """
        (%0: f32[64])
        %1: c64[33] = rfft[0] %0
        %2: c64[33] = exp %1
        %3: c64[33] = conj %1
        %4: c64[33] = exp %3
        %5: c64[33] = conj %4
        %6: c64[33] = add %2 %5
        %7: c64[] = constant[(0.5+0j)]
        %8: c64[33] = mul %6 %7
        %9: f32[64] = irfft[0] %8
        return %9
        """,
    )


def test_a_branch_cut_keeps_the_complex_transforms():
    assert_keeps(around("use_real_ffts", lambda x: jnp.fft.ifft(jnp.log(jnp.fft.fft(x))).real, f32(64)))


def hops(table, at, length):
    numbers = lax.GatherDimensionNumbers((), (0,), (0,))
    return lax.scan(
        lambda i, _: (lax.gather(table, i[:, None], numbers, (1,), mode="clip"), None), at, length=length
    )[0]


def test_a_short_search_is_unrolled():
    assert_rewrites(
        around("unroll_searches", lambda *args: hops(*args, 2), i32(4), i32(64)),
        """
        (%0: i32[4], %1: i32[64])
        %2: i32[] = constant[0]
        %3: i32[] = constant[3]
        %4: i32[64] = scan[carries=1, length=2] %1
          (%5: i32[64])
          %6: i32[64] = clamp %2 %5 %3
          %7: i32[64] = take[*] %0 %6
          return %7
        return %4
        """,
        """
        (%0: i32[4], %1: i32[64])
        %2: i32[] = constant[0]
        %3: i32[] = constant[3]
        %4: i32[64] = clamp %2 %1 %3
        %5: i32[64] = take[*] %0 %4
        %6: i32[64] = clamp %2 %5 %3
        %7: i32[64] = take[*] %0 %6
        return %7
        """,
    )
    assert_keeps(around("unroll_searches", lambda *args: hops(*args, 100), i32(4), i32(64)))
