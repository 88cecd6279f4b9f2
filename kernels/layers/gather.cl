// Concatenation and the picking of channels, from up to six tensors of `pixels` pixels.
// picks: [output block][lane]. One group for each `run` pixels of an output block.
#include "layers/launch.cl"

#define IN const global stored *restrict
#define AT_ONCE 4  // _GATHER_AT_ONCE on the host

// A source of -1 gives zero. `whole`, in a block's first lane, says that it is a copy of one of the source's.
typedef struct { int source, channel, whole; } Pick;

PLAIN void gather(IN a, IN b, IN c, IN d, IN e, IN f, const global Pick *restrict picks, uint pixels, uint run,
                  global stored *restrict out) {
#define SOURCE(n) (n == 1 ? b : n == 2 ? c : n == 3 ? d : n == 4 ? e : n == 5 ? f : a)
    const uint runs = CEIL_DIV(pixels, run), block = (uint)get_group_id(0) / runs;
    const uint start = ((uint)get_group_id(0) - block * runs) * run, stop = MIN(start + run, pixels);
    picks += block * LANES;
    out += (size_t)block * pixels * LANES;
    if (picks->whole) {
        const global stored *in = SOURCE(picks->source) + (size_t)picks->channel * pixels;
        for (uint own = start + ITEM; own < stop; own += AT_ONCE * GROUP) {
            vec x[AT_ONCE];
            UNROLL for (int i = 0; i < AT_ONCE; i++) x[i] = load(in, MIN(own + i * GROUP, stop - 1));
            UNROLL for (int i = 0; i < AT_ONCE; i++) if (own + i * GROUP < stop) store(out, own + i * GROUP, x[i]);
        }
        return;
    }
    const global stored *lanes[LANES];
    UNROLL for (int i = 0; i < LANES; i++) {
        const uint channel = picks[i].channel;
        lanes[i] = SOURCE(picks[i].source) + (size_t)(channel / LANES) * pixels * LANES + channel % LANES;
    }
    for (uint at = start + ITEM; at < stop; at += GROUP) {
        Lanes x;
        UNROLL for (int i = 0; i < LANES; i++)
            x.lane[i] = picks[i].source < 0 ? 0.0f : load_value(lanes[i], (size_t)at * LANES);
        store(out, at, x.all);
    }
}
