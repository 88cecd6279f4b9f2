// The work of layers/import.cl, for 8-bit pixels of up to 4 channels, by one warp of each work-group.
//
// The pixels can be in pinned host memory that the host is still filling. Then the first layers run while
// the rest of the image is copied. A warp takes a segment of a row at a time, from an atomic counter.
#include "gpu/tensor/epilogue.cl"
#include "gpu/tensor/load.cl"

#define ROWS_PER_COUNTER 8
#define STREAM_HEADER 4096  // before streamed pixels; its first word says how many bytes have arrived

typedef struct {
    int height, width, top, left;  // of the pixels, and the padding before them
    Shape to;
    uint segments, segment_width;  // in a row; at most SEGMENT
    uint rows;                     // of the batch, rounded up to whole counters; 0 if there is nothing to import
    uint first_counter;
    float scale[4], shift[4];
} Pixels;

// A counter that gives each of `count` tasks to one work-group, then one past the end to every work-group.
// It wraps after two runs, so `count + groups` or more means an odd run.
INLINE uint take_ticket(global uint *counter, uint count) {
    uint ticket;
    asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(ticket) : "l"((ulong)counter), "r"(2 * (count + (uint)get_num_groups(0)) - 1) : "memory");
    return ticket;
}

INLINE void count_finished(global uint *counter, uint count) {
    asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"((ulong)counter), "r"(count) : "memory");
}

INLINE void await_count(const global uint *counter, uint expected) {
    for (uint seen = 0; seen != expected;)
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"((ulong)counter) : "memory");
}

// The host answers reads of one address one at a time, so a single warp asks, and tells the others.
INLINE void relay_arrivals(ulong stream, uint total, global uint *state, uint set) {
    state[ARRIVED + 1 - set] = 0;
    for (uint told = 0, arrived; told < total; told = arrived) {
        asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(arrived) : "l"(stream) : "memory");
        if (arrived != told)
            asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"((ulong)(state + ARRIVED + set)), "r"(arrived)
                         : "memory");
    }
}

// The first task is to relay; each of the others is a segment.
INLINE void import_pixels(local Shared *shared, Pixels p, ulong pixels, ulong stream, global uint *state, uint lane) {
    const uint tasks = 1 + p.rows * p.segments, per_run = tasks + get_num_groups(0), channels = p.to.channels;
    const uint total = p.to.batch * p.height * p.width * channels;
    uint arrived = stream ? 0 : total, ticket = lane ? 0 : take_ticket(state + PIXEL_TICKET, tasks);
    if (stream) pixels = stream + STREAM_HEADER;
    ROLLED for (;;) {
        ticket = from_lane(ticket, 0);
        const uint set = ticket >= per_run, task = ticket - set * per_run, row = (task - 1) / p.segments;
        if (task >= tasks) return;
        if (task == 0 && stream && lane == 0) relay_arrivals(stream, total, state, set);
        if (lane == 0) ticket = take_ticket(state + PIXEL_TICKET, tasks);
        if (task == 0) continue;
        const uint image = row / p.to.height, counter = p.first_counter + row / ROWS_PER_COUNTER * 2 + set;
        if (image < p.to.batch) {
            // Reflected or not, the segment's columns lie within its length of its first one.
            const int left = (task - 1) % p.segments * p.segment_width;
            const int count = min((int)p.segment_width, p.to.width - left);
            const int first = mirror(left - p.left, p.width, 0);
            const bool reflected = left < p.left || left + count > p.left + p.width;
            const uint line = (image * p.height + mirror(row - image * p.to.height - p.top, p.height, 0)) * p.width;
            const uint start = (line + max(first - (reflected ? count : 0), 0)) * channels & ~15u;
            const uint stop = (line + min(first + count, p.width)) * channels;
            while (arrived < stop) {
                asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(arrived)
                             : "l"((ulong)(state + ARRIVED + set)) : "memory");
            }
            ROLLED for (uint at = start + 16 * lane; at < stop; at += 16 * 32)
                copy_async(ADDRESS(shared->segment) + at - start, pixels + at, min(total - at, 16u));
            asm volatile("cp.async.wait_all;" ::: "memory");
            sync_warp();
            const ulong out = shared->layers[0].address[FIRST_SOURCE] + (ulong)(row * p.to.width + left) * PIXEL_BYTES;
            _Pragma("unroll 2") for (int i = lane; i < count; i += 32) {
                const uint at = (line + mirror(left + i - p.left, p.width, 0)) * channels - start;
                Lanes value = {(vec)0.0f};
                EACH(c, 4) if (c < channels) value.lane[c] = ((local uchar *)shared->segment)[at + c] * p.scale[c] + p.shift[c];
                uint words[WORDS];
                encode(words, value.all);
                store_pixel(out + i * PIXEL_BYTES, words);
            }
        }
        sync_warp();
        if (lane == 0) state[counter ^ 1] = 0, count_finished(state + counter, 1);
    }
}
