// Pixel shuffle: each of a channel's `phases` channels in the coarse tensor is one position in a cell of the fine
// one. If the host sets INVERSE the input is the fine one. For each place in `to`.
#include "layers/launch.cl"

typedef struct { uint slices, rows, columns; } Cell;

PLAIN void pixel_shuffle(const global stored *restrict in, Shape from, Cell cell,
                         global stored *restrict out, Shape to) {
    const uint phases = cell.slices * cell.rows * cell.columns;
    EACH_PLACE(p, to) {
        const uint phase = (p.image % cell.slices * cell.rows + p.y % cell.rows) * cell.columns + p.x % cell.columns;
        const size_t coarse = index_of(from, 0, p.image / cell.slices, p.y / cell.rows, p.x / cell.columns);
        Lanes x = {(vec)0.0f};
        UNROLL for (int i = 0; i < LANES; i++) {
            const uint c = MIN(p.block * LANES + i, to.channels - 1), line = c % phases / cell.columns;
            const size_t fine = index_of(from, 0, p.image * cell.slices + line / cell.rows,
                                         p.y * cell.rows + line % cell.rows, p.x * cell.columns + c % cell.columns);
            if (INVERSE) x.lane[i] = load_value(in, value_index(from, c / phases, fine));
            else x.lane[i] = load_value(in, value_index(from, c * phases + phase, coarse));
        }
        store(out, index_at(to, p), zero_padding(x.all, p.block, to.channels));
    }
}
