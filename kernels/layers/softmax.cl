// Softmax over the channels. For each place in a tensor of one block.
#include "exponential.cl"
#include "layers/launch.cl"

PLAIN void softmax(const global stored *restrict in, global stored *restrict out, Shape to) {
    const Shape pixels = {to.batch, 1, to.height, to.width};
    const int blocks = blocks_of(to);
    EACH_PLACE(p, pixels) {
        const size_t pixel = index_at(pixels, p);
#define VALUES(block) load(in, block * pixels_of(to) + pixel)
#define POWERS(block) (real_lanes(block, to.channels) ? decay(VALUES(block) - peak) : (vec)0.0f)
        Lanes peaks = {(vec)-INFINITY};
        vec sums = 0.0f, last;
        for (int block = 0; block < blocks; block++) {
            const vec x = VALUES(block);
            peaks.all = real_lanes(block, to.channels) & (x > peaks.all) ? x : peaks.all;
            sums += x * 0.0f;  // NaN if x has overflowed
        }
        UNROLL for (int step = LANES / 2; step; step /= 2)
            UNROLL for (int i = 0; i < step; i++) peaks.lane[i] = MAX(peaks.lane[i], peaks.lane[i + step]);
        const float peak = peaks.lane[0];
        for (int block = 0; block < blocks; block++) sums += last = POWERS(block);
        const float share = 1.0f / lanes_summed(sums);
        for (int block = 0; block < blocks; block++)
            store(out, block * pixels_of(to) + pixel, (block + 1 < blocks ? POWERS(block) : last) * share);
    }
}
