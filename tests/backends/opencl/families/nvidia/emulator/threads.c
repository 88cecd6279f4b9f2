// Runs one work-group of the general kernel as coroutines, and stands in for the tensor cores.
// The layouts of the matrices are those of NVIDIA's PTX manual.
#include <math.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

enum { STACK = 1 << 16, LONGEST_WAIT = 1 << 22, MOST_PRODUCTS = 1024 };
typedef uint32_t uint;
typedef uint64_t ulong;
typedef struct { float *d; ulong a, b; int rows, type; } Product;

void layers(ulong, int, ulong, int, ulong, ulong, ulong, ulong, ulong, ulong, ulong, ulong, ulong, ulong, ulong, ulong,
            ulong, ulong, ulong, ulong, ulong);

static ucontext_t caller, threads[THREADS];
static char stacks[THREADS][STACK];
static Product products[THREADS][MOST_PRODUCTS];
static const ulong *arguments;
static ulong base;
static float halves[1 << 16];
static uint own, ended, failed, idle, arrivals[6], warp_arrivals[THREADS / 32], queued[THREADS];
static uint offered[2][THREADS][6];

uint thread_id(void) { return own; }
ulong base_address(void) { return base; }
uint base_offset(ulong pointer) { return pointer - (base = base ? base : pointer - 1024); }

void fail(void) {
    failed = 1;
    setcontext(&caller);
}

static void switch_to(uint next) {
    if (++idle > LONGEST_WAIT) fail();
    const uint from = own;
    swapcontext(threads + from, threads + (own = next));
}

void pause_thread(void) { switch_to((own + 1) % THREADS); }

void pass(uint barrier) { arrivals[barrier]++; }

void meet(uint barrier, uint count) {
    idle = 0;
    for (const uint all = (arrivals[barrier]++ / count + 1) * count; arrivals[barrier] < all;) pause_thread();
}

// Returns what each lane of the warp has offered.
static uint (*offer(const uint *words, int count))[6] {
    const uint first = own / 32 * 32, round = warp_arrivals[own / 32]++ / 32;
    memcpy(offered[round % 2][own], words, 4 * count);
    while (warp_arrivals[own / 32] / 32 == round) switch_to(first + (own + 1) % 32);
    return offered[round % 2] + first;
}

uint exchange(uint value, uint lane) { return offer(&value, 1)[lane][0]; }

float from_half(uint bits) { return halves[bits]; }

uint to_half(float value) {
    const uint sign = signbit(value) ? 0x8000 : 0;
    if (!(fabsf(value) < 65520)) return sign | (isnan(value) ? 0x7e00 : 0x7c00);
    const int exponent = fabsf(value) < 0x1p-14f ? -14 : ilogbf(value);
    return sign | ((exponent + 14) << 10) + (uint)rintf(ldexpf(fabsf(value), 10 - exponent));
}

// One row of a matrix in local memory: 8x8 blocks of 16 bytes a row, at the descriptor's two steps.
static void read_row(float *to, ulong descriptor, uint row, int type) {
    const uint start = (descriptor & 0x3fff) + row / 8 * (descriptor >> 32 & 0x3fff) + row % 8;
    for (uint part = 0; part < 2; part++, to += 8) {
        const uint16_t *from = (const uint16_t *)(base + 16 * (start + part * (descriptor >> 16 & 0x3fff)));
        for (int k = 0; k < 8; k++) {
            const uint bits = type == 1 ? from[k] << 16 : k % 2 ? from[k] << 16 | from[k - 1] & 0xe000 : 0;
            if (type) memcpy(to + k, &bits, 4);
            else to[k] = halves[from[k]];
        }
    }
}

static void add_products(float *d, const float a[2][16], const float *b) {
    for (int i = 0; i < 2; i++) {
        float sum = 0;
        for (int k = 0; k < 16; k++) sum += a[i][k] * b[k];
        d[2 * i] += sum;
    }
}

void queue_product(float *d, ulong a, ulong b, int rows, int type) {
    if (queued[own] == MOST_PRODUCTS) fail();
    products[own][queued[own]++] = (Product){d, a, b, rows, type};
}

void finish_products(void) {
    idle = 0;
    const uint count = queued[own];
    queued[own] = 0;
    for (const Product *p = products[own]; p < products[own] + count; p++) {
        float a[2][16], b[16];
        for (int i = 0; i < 2; i++) read_row(a[i], p->a, own / 32 % 4 * 16 + own % 32 / 4 + 8 * i, p->type);
        for (int n = 0; n < 2 * p->rows; n++) {
            read_row(b, p->b, n / 2 * 8 + own % 4 * 2 + n % 2, p->type);
            add_products(p->d + n / 2 * 4 + n % 2, a, b);
        }
    }
}

void load_matrices(uint *m, uint address) {
    uint(*lanes)[6] = offer(&address, 1);
    for (int i = 0; i < 4; i++) m[i] = ((const uint *)(base + lanes[8 * i + own % 32 / 4][0]))[own % 4];
}

void warp_product(float *d, const uint *a, const uint *b) {
    uint(*lanes)[6] = offer((uint[]){a[0], a[1], a[2], a[3], b[0], b[1]}, 6);
    float rows[2][16], column[16];
#define HALF_AT(row, word, k) halves[lanes[4 * (row) + (k) % 8 / 2][word] >> (k) % 2 * 16 & 0xffff]
    for (int n = 0; n < 2; n++) {
        for (int k = 0; k < 16; k++) {
            for (int i = 0; i < 2; i++) rows[i][k] = HALF_AT(own % 32 / 4, i + k / 8 * 2, k);
            column[k] = HALF_AT(own % 4 * 2 + n, 4 + k / 8, k);
        }
        add_products(d + n, rows, column);
    }
}

static void work_item(void) {
    const ulong *a = arguments;
    layers(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12], a[13], a[14], a[15], a[16],
           a[17], a[18], a[19], a[20]);
    for (ended++; ended < THREADS;) pause_thread();
}

// Nonzero if the kernel hung, or copied outside local memory. `table` has the value of each fp16 number.
int launch(const ulong *given, const float *table) {
    memcpy(halves, table, sizeof halves);
    memset(arrivals, 0, sizeof arrivals), memset(warp_arrivals, 0, sizeof warp_arrivals), memset(queued, 0, sizeof queued);
    arguments = given, own = ended = failed = idle = 0;
    for (int i = 0; i < THREADS; i++) {
        getcontext(threads + i);
        threads[i].uc_stack = (stack_t){.ss_sp = stacks[i], .ss_size = STACK}, threads[i].uc_link = &caller;
        makecontext(threads + i, work_item, 0);
    }
    swapcontext(&caller, threads);
    return failed;
}
