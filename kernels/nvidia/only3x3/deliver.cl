// The work of layers/export.cl, for an output of one channel, by one warp of each work-group.
//
// The result goes straight to pinned host memory, a parcel at a time, as soon as its rows are finished. So the
// host copies it out while the last layers still run. A byte for each parcel, before the result, says that it is there.
#include "nvidia/only3x3/pixels.cl"

#define RECEIPTS 4096  // bytes before the result
enum { FINITE = 1, NOT_FINITE };

typedef struct {
    uint pixels, parcel;  // in all, a multiple of 4; in a parcel, a multiple of 512
    uint first_counter, expected;  // of the last layer: a finished band's count
    uint band, lift;  // a band's rows, and those of the first that lie above the image
    uint sigmoid, mask;
    float threshold;
} Delivery;

INLINE uint band_of(Rows rows, Delivery d, uint pixel) {
    const uint row = pixel / rows.width;
    return (row + row / rows.height * (rows.period - rows.height) + d.lift) / d.band;
}

// Returns NaN unless all four values are finite.
INLINE float send(Delivery d, float4 values, ulong to, uint pixel) {
    const float check = dot(values, (float4)0.0f);
    if (d.sigmoid) values = 1.0f / (1.0f + exp(-values));
    if (d.mask) *(global uchar4 *)(to + pixel) = convert_uchar4(-(values > d.threshold));
    else *(global float4 *)(to + 4 * (ulong)pixel) = values;
    return check;
}

INLINE void deliver(local Shared *shared, const local Layer *last, Delivery d, ulong outbox, global uint *state,
                    uint lane) {
    const uint parcels = CEIL_DIV(d.pixels, d.parcel), per_run = parcels + get_num_groups(0);
    AWAIT(shared->ending, 0);
    ROLLED for (;;) {
        const uint ticket = from_lane(lane ? 0 : take_ticket(state + PARCEL_TICKET, parcels), 0);
        const uint set = ticket >= per_run, parcel = ticket - set * per_run;
        if (parcel >= parcels) return;
        if (!outbox) continue;  // the ticket counter keeps step with the others
        const uint start = parcel * d.parcel, stop = min(start + d.parcel, d.pixels);
        const uint last_band = band_of(last->grid.rows, d, stop - 1);
        for (uint band = band_of(last->grid.rows, d, start) + lane; band <= last_band; band += 32)
            await_count(state + d.first_counter + 2 * band + set, d.expected);
        sync_warp();
        float check = 0.0f;
        ROLLED for (uint first = start + 4 * lane; first < stop; first += 512) {
            float4 values[4];
            EACH(i, 4) values[i] = load_fresh(last->address[OUTPUT] + 4 * (ulong)min(first + 128 * i, stop - 4));
            EACH(i, 4) if (first + 128 * i < stop) check += send(d, values[i], outbox + RECEIPTS, first + 128 * i);
        }
        const uint receipt = any_lane(check != 0.0f) ? NOT_FINITE : FINITE;
        sync_warp();
        if (lane == 0)
            asm volatile("st.release.sys.global.u8 [%0], %1;" ::"l"(outbox + parcel), "r"(receipt) : "memory");
    }
}
