// The work of layers/import.cl and layers/export.cl, as jobs of the same launch.
//
// The pixels can be in pinned host memory that the host is still filling, and the result goes back there a parcel
// at a time. So the first layers run during the host's copy of the image, and the last during that of the result.
#include "nvidia/general/pixels.cl"
#include "nvidia/general/scheduler.cl"

#define STREAM_HEADER 4096  // before streamed pixels; its first word says how many bytes have arrived
#define RECEIPTS 4096       // before the result: a byte for each parcel, which says that it is there
enum { FINITE = 1, NOT_FINITE };
enum { UINT8, UINT16, FLOAT32 };

// In place of the Layout card. A (scale, shift) for each channel follows it.
typedef struct {
    ulong pixels, unused;
    uint type;
    int height, width, top, left;  // and the padding before them
} CARD Import;

typedef struct {
    ulong source, unused;
    uint sigmoid, mask;
    float threshold;
    uint top, left, height, width;  // of the window that is sent
} CARD Delivery;

// The host answers reads of one address one at a time, so a single thread asks, and tells the others.
// It also clears the flag that export.cl may set.
INLINE void relay_arrivals(Worker *w, ulong stream) {
    if (w->id == 0) {
        *(global uint *)LAYER(w)->output = 0;
        const uint bytes = JOB(w)->count;
        ROLLED for (uint told = 0, arrived; told < bytes; told = arrived) {
            arrived = stream ? read_from_host(stream) : bytes;
            if (arrived != told) add_to_count(STATE(w) + JOB(w)->partials_counter, arrived - told);
        }
    }
    ask_for_job(w);
}

// Some rows of one image. The job's `weights` and `partials` are the first and last byte that they need.
INLINE void import_rows(Worker *w, uint2 wait, ulong stream) {
    const local Layer *layer = LAYER(w);
    const local Import *in = (const local Import *)LAYOUT(w);
    const Job job = *JOB(w);
    const local uchar *bytes = (const local uchar *)(w->memory + layer->ring.start);
    const ulong pixels = stream ? stream + STREAM_HEADER : in->pixels;
    await_inputs(w, wait);
    ROLLED for (uint at = job.weights + 16 * w->id; at < job.partials; at += 16 * THREADS)
        copy_bytes_async(address_of(bytes) + at - job.weights, pixels + at, MIN(job.partials - at, 16));
    ask_for_job(w);
    await_own_copies();
    sync_threads();
    const uint channels = layer->channels, type = warp_uniform(in->type), width = layer->width;
    ROLLED for (uint plane = 0; plane < layer->planes; plane++) {
        const uint real = MIN(channels - 8 * plane, 8);
        float2 scaling[8];
        EACH(i, 8) scaling[i] = ((const local float2 *)PROLOGUES(w))[8 * plane + i];
        global Pixel *out = (global Pixel *)layer->output + (ulong)plane * layer->pixels
            + (job.image * layer->height + job.first) * width;
        ROLLED for (uint column = w->id; column < width; column += THREADS) {
            const uint x = mirror((int)column - in->left, in->width, 0);
            ROLLED for (uint row = 0; row < job.count; row++) {
                const int y = mirror(job.first + row - in->top, in->height, 0);
                const uint value = ((job.image * in->height + y) * in->width + x) * channels + 8 * plane;
                const local uchar *from = bytes + ((value << type) - job.weights);
                Plane v;  // lanes past the last channel read what follows, and their scale is zero
                if (type == UINT8) { EACH(i, 8) v.at[i] = i < 4 || real > 4 ? as_float(0x4b000000 | from[i]) - 0x1p23f : 0.0f; }
                else if (type == UINT16) { EACH(i, 8) v.at[i] = ((const local ushort *)from)[i]; }
                else { EACH(i, 8) v.at[i] = i < real ? ((const local float *)from)[i] : 0.0f; }
                EACH(i, 8) v.at[i] = v.at[i] * scaling[i].x + scaling[i].y;
                out[row * width + column] = encoded(v.all);
            }
        }
    }
}

// Where the result's nth pixel lies in a plane.
INLINE uint in_source(const local Layer *layer, const local Delivery *d, uint n) {
    const uint row = n / d->width, image = row / d->height;
    return (image * layer->height + d->top + row - image * d->height) * layer->width + d->left + n - row * d->width;
}

// A mask, or the values of one channel. The job's `image` is its parcel, and `first` that parcel's first pixel.
INLINE void deliver_parcel(Worker *w, uint2 wait, ulong outbox) {
    const local Layer *layer = LAYER(w);
    const local Delivery *d = (const local Delivery *)LAYOUT(w);
    local uint *receipt = (local uint *)(w->memory + layer->ring.start);
    const uint stop = JOB(w)->first + JOB(w)->count, channels = layer->channels;
    const bool crops = d->height != layer->height || d->width != layer->width;
    if (w->id == 0) *receipt = FINITE;
    await_inputs(w, outbox ? wait : (uint2)0);
    float check = 0.0f;
    _Pragma("unroll 2") for (uint first = JOB(w)->first + 4 * w->id; outbox && first < stop; first += 4 * THREADS) {
        float best[4] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
        uint classes[4] = {0, 0, 0, 0}, at[4];
        EACH(i, 4) at[i] = MIN(first + i, stop - 1);
        if (crops) EACH(i, 4) at[i] = in_source(layer, d, at[i]);
        ROLLED for (uint plane = 0; plane < layer->planes; plane++) {
            Pixel pixels[4];
            EACH(i, 4) pixels[i] = ((const global Pixel *)d->source)[(ulong)plane * layer->pixels + at[i]];
            EACH(i, 4) {
                const Plane v = {decoded(pixels[i])};
                EACH(c, 8) if (8 * plane + c < channels) {
                    check += v.at[c] * 0.0f;
                    if (v.at[c] > best[i]) best[i] = v.at[c], classes[i] = 8 * plane + c;
                }
            }
        }
        if (d->sigmoid) EACH(i, 4) best[i] = 1.0f / (1.0f + exp(-best[i]));
        if (channels == 1) EACH(i, 4) classes[i] = best[i] > d->threshold;
        if (d->mask) *(global uint *)(outbox + RECEIPTS + first) = classes[0] | classes[1] << 8 | classes[2] << 16 | classes[3] << 24;
        else *(global float4 *)(outbox + RECEIPTS + 4 * (ulong)first) = (float4)(best[0], best[1], best[2], best[3]);
    }
    if (check != 0.0f) *receipt = NOT_FINITE;
    ask_for_job(w);
    sync_threads();
    if (outbox && w->id == THREADS - 1) tell_host(outbox + JOB(w)->image, *receipt);
}
