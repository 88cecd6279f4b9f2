// Layer norm over each pixel's channels. parameters: [block][gamma, beta] vectors.
// A group takes TILE pixels, which the host defines.
// On a GPU its items also share out the blocks, for deep layers have few pixels.
#include "layers/launch.cl"

#define ACROSS MIN(GROUP, TILE)  // items side by side
#define SHARES (GROUP / ACROSS)
#define EACH(i) UNROLL for (int i = 0; i < TILE / ACROSS; i++)
#define OWN_BLOCKS(block) for (int block = ITEM / ACROSS; block < blocks_of(to); block += SHARES)

// The sum over all the lanes and shares of this item's pixel.
INLINE float total(vec own, local float *shared) {
    if (SHARES == 1) return lanes_summed(own);
    shared[ITEM] = lanes_summed(own);
    SYNC();
    float sum = 0.0f;
    UNROLL for (int share = 0; share < SHARES; share++) sum += shared[share * ACROSS + ITEM % ACROSS];
    return sum;
}

PLAIN void channel_norm(const global stored *restrict in, const global vec *restrict parameters, float epsilon,
                        global stored *restrict out, Shape to) {
    local float shared[2][GROUP];
    const size_t pixels = pixels_of(to), first = get_group_id(0) * TILE + ITEM % ACROSS;
#define AT(block, i) (block * pixels + MIN(first + i * ACROSS, pixels - 1))
    vec sums[TILE / ACROSS];
    float mean[TILE / ACROSS], gain[TILE / ACROSS];
    EACH(i) sums[i] = 0.0f;
    OWN_BLOCKS(block) EACH(i) sums[i] += load(in, AT(block, i));
    EACH(i) mean[i] = total(sums[i], shared[0]) / to.channels, sums[i] = 0.0f;
    OWN_BLOCKS(block) EACH(i) {
        const vec deviation = real_lanes(block, to.channels) ? load(in, AT(block, i)) - mean[i] : (vec)0.0f;
        sums[i] += deviation * deviation;
    }
    EACH(i) gain[i] = 1.0f / sqrt(total(sums[i], shared[1]) / to.channels + epsilon);
    OWN_BLOCKS(block) EACH(i) {
        const vec normal = (load(in, AT(block, i)) - mean[i]) * gain[i];
        if (first + i * ACROSS < pixels) store(out, AT(block, i), normal * parameters[2 * block] + parameters[2 * block + 1]);
    }
}
