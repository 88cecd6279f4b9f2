// The entry point of a kernel that runs a chain of layers, one after the other, in one launch. Waking a driver's threads
// for each launch can take as long as a small layer does on many cores.
//
// The file that includes this one defines `run_layer` and its two structs: a Layer, which has an `output`, and
// Arguments, which are all pointers and have a `target`.
//
// script: for each layer, a Link, and then a Stretch for each worker
#include "cpu/norm.cl"

// As on the host.
#define MAX_ARGUMENTS 36
#define EACH_POINTER(f)                                                                                          \
    f(0) f(1) f(2) f(3) f(4) f(5) f(6) f(7) f(8) f(9) f(10) f(11) f(12) f(13) f(14) f(15) f(16) f(17) f(18) f(19) \
    f(20) f(21) f(22) f(23) f(24) f(25) f(26) f(27) f(28) f(29) f(30) f(31) f(32) f(33) f(34) f(35) f(36) f(37)  \
    f(38) f(39) f(40) f(41) f(42) f(43) f(44) f(45) f(46) f(47)
#define AS_PARAMETER(i) , global void *pointer##i
#define AS_ITEM(i) , pointer##i

// `places` say which pointers are the layer's arguments. They count from 1, and 0 is null. It fills whole cache lines.
typedef struct __attribute__((aligned(CACHE_LINE))) { int places[MAX_ARGUMENTS]; Layer layer; } Link;

RARELY void run_chain(global Link *link, int layers, global void *const *pointers, int worker, int workers) {
    ROLLED while (layers--) {
        union { Arguments named; global void *all[MAX_ARGUMENTS]; } arguments;
        ROLLED for (int i = 0; i < MAX_ARGUMENTS; i++) arguments.all[i] = pointers[link->places[i]];
        const Layer layer = link->layer;
        global Stretch *stretches = (global Stretch *)(link + 1);
        Queue queue = open_queue(stretches, worker, workers);
        arguments.named.target.output = &layer.output;
        run_layer(&layer, &arguments.named, &queue);
        const bool last = completes_layer(&queue);
        if (last && layer.output.groups) merge_norm(&arguments.named.target);
        close_queue(&queue, last, layers > 0);
        link = (global Link *)(stretches + workers);
    }
}

#define CHAIN(name)                                                                  \
    WORKER void name(global Link *script, int layers EACH_POINTER(AS_PARAMETER)) {   \
        global void *const pointers[] = {0 EACH_POINTER(AS_ITEM)};                   \
        run_chain(script, layers, pointers, get_global_id(0), get_global_size(0));   \
    }
