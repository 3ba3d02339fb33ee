"""A matrix product as a loop over tiles, which numba compiles."""

import numba
from numba.extending import register_jitable

from explorer.model.kernels import compilation, tiles
from explorer.model.kernels.tiles import FLOAT32, ROWS, WEIGHT_ROWS, accumulate_tile_sums, compute_tile_dots

_PANEL_ROWS = 8 * WEIGHT_ROWS  # weight rows that stay in the cache while every row passes


@register_jitable
def multiply_share(
    dtype: int,
    weight: int,
    is_transposed: bool,
    inputs: int,
    products: int,
    rows: int,
    output_count: int,
    input_count: int,
    thread: int,
    thread_count: int,
) -> None:
    """Multiply the `rows` × `input_count` floats at `inputs` by the matrix at `weight`, into `products`.

    If `is_transposed`, the matrix is stored as inputs × outputs, and each thread adds to its own copy of `products`.
    """
    count, width = (input_count, output_count) if is_transposed else (output_count, input_count)
    vectors, scalars = (products + 4 * rows * width * thread, inputs) if is_transposed else (inputs, products)
    panels, item_size = (count + _PANEL_ROWS - 1) // _PANEL_ROWS, 4 if dtype == FLOAT32 else 2
    for panel in range(panels * thread // thread_count, panels * (thread + 1) // thread_count):
        for row in range(0, rows, ROWS):
            for n in range(panel * _PANEL_ROWS, min(count, (panel + 1) * _PANEL_ROWS), WEIGHT_ROWS):
                vector, tile = vectors + 4 * row * width, weight + item_size * n * width
                cell = scalars + 4 * (row * count + n)
                if is_transposed:
                    accumulate_tile_sums(dtype, vector, tile, cell, width, count, rows - row, count - n)
                else:
                    compute_tile_dots(dtype, vector, tile, cell, width, count, rows - row, count - n)


def _multiply_panels(
    dtype: int,
    weight: int,
    is_transposed: bool,
    inputs: int,
    products: int,
    rows: int,
    output_count: int,
    input_count: int,
    thread_count: int,
) -> None:
    for index in numba.prange(thread_count):
        thread = numba.int64(index)
        multiply_share(
            dtype, weight, is_transposed, inputs, products, rows, output_count, input_count, thread, thread_count
        )


KERNEL = compilation.Kernel(_multiply_panels, f"void(int64, int64, boolean{', int64' * 6})", (tiles,))
