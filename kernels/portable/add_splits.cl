// Ends a convolution of general.cl whose sums were split. split_sums: [split] fp32 tensors.
// One work-item per output quad; each block and sample has `parts` groups. The order of the sum is fixed.
#include "portable/epilogue.cl"

#define ITEMS 64

kernel GROUP_OF(ITEMS) void add_splits(const global float4 *restrict split_sums, int splits, EPILOGUE_ARGUMENTS) {
    const Shape work = {1, 1, to.batch / slices, parts};
    const Place mine = place_of(work, get_group_id(0));
    const uint item = own_item(), sample = mine.y, quad = 2 * mine.block + item % 2;
    const uint pixels = slices * to.height * to.width, pixel = mine.x * (ITEMS / 2) + item / 2;
    const Epilogue e = EPILOGUE;
    const Pixel own = {sample * pixels + pixel, pixel < pixels};
    const size_t at = quad_index(pixels_of(to), quad, own.index), stride = 2 * vectors_of(to);
    float4 sum = 0.0f;
    if (own.real)
        _Pragma("unroll 4") for (int split = 0; split < splits; split++) sum += split_sums[split * stride + at];
    QuadTally tally = NO_QUAD_TALLY;
    write_quads(e, sample, quad, 1, &own, &sum, &tally);
#if SCALED
    local float4 shared[4 * (ITEMS + 1)];
    write_block_partials(e, &tally, shared, ITEMS, item, sample, mine.block, mine.x);
#endif
}
