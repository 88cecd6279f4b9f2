// Max and average pooling, with sliding or adaptive windows. The host gives each output slice, row and column the
// input positions that its window holds, so padding never wins a maximum. For each place in `to`.
#include "layers/launch.cl"

typedef struct { int start, stop; float share; } Span;  // share: 1 / the positions that an average counts

PLAIN void pool(const global stored *restrict in, Shape from, Slices depth, const global Span *restrict slices,
                const global Span *restrict rows, const global Span *restrict columns, int maximum,
                global stored *restrict out, Shape to) {
    EACH_PLACE(p, to) {
        const int sample = (uint)p.image / (uint)depth.outputs;
        const Span deep = slices[p.image - sample * depth.outputs], down = rows[p.y], across = columns[p.x];
        vec result = maximum ? -INFINITY : 0.0f;
        for (int z = deep.start; z < deep.stop; z++)
            for (int y = down.start; y < down.stop; y++) {
                const size_t row = index_of(from, p.block, sample * depth.inputs + z, y, 0);
                for (int x = across.start; x < across.stop; x++) {
                    const vec value = load(in, row + x);
                    result = maximum ? larger(result, value) : result + value;
                }
            }
        if (!maximum) result *= deep.share * down.share * across.share;
        store(out, index_at(to, p), zero_padding(result, p.block, to.channels));
    }
}
