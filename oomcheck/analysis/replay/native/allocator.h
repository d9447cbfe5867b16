/* `oomcheck.allocator`, for the default settings and for expandable segments. The names follow it. */

#include "arena.h"

#define MIB ((Int)1 << 20)
#define SMALLEST_BLOCK 512
#define LARGEST_SMALL_BLOCK MIB
#define SMALL_SEGMENT (2 * MIB)
#define OWN_SEGMENT_FROM (10 * MIB)
#define DRIVER_PAGE (2 * MIB)

enum { FREE, ALLOCATED, UNMAPPED };

typedef struct {
    List blocks; /* The free ones, by size and then address. */
    List unmapped;
    int small;
} Pool;

typedef struct Block {
    Int size, address, range_start;
    struct Block *previous, *next;
    Pool *pool;
    int state;
} Block;

typedef struct {
    Arena arena;
    Int capacity, allowed, device_total, large_segment_size;
    int expandable;
    Int allocated, peak_allocated, reserved, peak_reserved, retries, taken, next_address;
    List pools; /* The small and the large one of each stream. */
    Block *spare;
} Allocator;

static Int round_up(Int size, Int multiple) { return (size + multiple - 1) / multiple * multiple; }

static int is(const Block *block, int state) { return block && block->state == state; }

static Block *free_block(const Pool *pool, Int index) { return pool->blocks.items[index]; }

static Int first_fit(const Pool *pool, Int size, Int address) {
    Int low = 0, high = pool->blocks.count;
    while (low < high) {
        Int middle = (low + high) / 2;
        const Block *block = free_block(pool, middle);
        if (block->size < size || (block->size == size && block->address < address)) low = middle + 1;
        else high = middle;
    }
    return low;
}

static void pool_add(Allocator *a, Block *block) {
    block->state = FREE;
    insert_at(&a->arena, &block->pool->blocks, first_fit(block->pool, block->size, block->address), block);
}

static void pool_remove(Block *block) {
    remove_at(&block->pool->blocks, first_fit(block->pool, block->size, block->address));
}

static Block *make_block(Allocator *a, Block like) {
    Block *block = a->spare;
    if (block) a->spare = block->next;
    else block = take(&a->arena, sizeof(Block));
    *block = like;
    return block;
}

static void discard(Allocator *a, Block *block) {
    block->next = a->spare;
    a->spare = block;
}

static Block *split(Allocator *a, Block *block, Int size) {
    Block *rest = make_block(a, *block);
    rest->address += size;
    rest->size -= size;
    rest->previous = block;
    if (rest->next) rest->next->previous = rest;
    block->size = size;
    return block->next = rest;
}

static void absorb_next(Allocator *a, Block *block) {
    Block *gone = block->next;
    block->size += gone->size;
    block->next = gone->next;
    if (block->next) block->next->previous = block;
    discard(a, gone);
}

/* Joins a block to its free neighbours, and puts the whole in the pool. */
static Block *merge(Allocator *a, Block *block) {
    if (is(block->next, FREE)) {
        pool_remove(block->next);
        absorb_next(a, block);
    }
    if (is(block->previous, FREE)) {
        block = block->previous;
        pool_remove(block);
        absorb_next(a, block);
    }
    pool_add(a, block);
    return block;
}

static int can_take(const Allocator *a, Int size) { return a->taken + round_up(size, DRIVER_PAGE) <= a->capacity; }

static void account(Allocator *a, int sign, Int size) {
    a->reserved += sign * size;
    a->taken += sign * round_up(size, DRIVER_PAGE);
    if (a->reserved > a->peak_reserved) a->peak_reserved = a->reserved;
}

static Block *place(Allocator *a, Pool *pool, Int size, int state) {
    Int address = a->next_address;
    a->next_address += round_up(size, DRIVER_PAGE);
    return make_block(a, (Block){size, address, address, NULL, NULL, pool, state});
}

static Int page_of(const Allocator *a, const Pool *pool) { return pool->small ? SMALL_SEGMENT : a->large_segment_size; }

#include "expandable.h"

static void empty_cache(Allocator *a) {
    for (Int number = 0; number < a->pools.count; number++) {
        Pool *pool = a->pools.items[number];
        /* From the largest down, since what unmapping leaves of a block is smaller and holds no page. */
        for (Int index = pool->blocks.count - 1; index >= 0; index--) {
            Block *block = free_block(pool, index);
            if (a->expandable) {
                index += unmap_free_pages(a, block);
            } else if (!block->previous && !block->next) {
                account(a, -1, block->size);
                discard(a, remove_at(&pool->blocks, index));
            }
        }
    }
}

static Block *ask_driver(Allocator *a, Pool *pool, Int size) {
    Int segment = size < OWN_SEGMENT_FROM ? page_of(a, pool) : round_up(size, DRIVER_PAGE);
    if (a->allowed >= 0 && a->reserved + segment > a->allowed) return NULL;
    if (a->expandable) return grow(a, pool, size);
    if (!can_take(a, segment)) return NULL;
    account(a, 1, segment);
    return place(a, pool, segment, FREE);
}

/* NULL when the card is full. */
static Block *allocate(Allocator *a, Int requested, Int stream) {
    Int size = round_up(requested, SMALLEST_BLOCK);
    int small = size <= LARGEST_SMALL_BLOCK;
    Pool *pool = entry(&a->arena, &a->pools, 2 * stream + small, sizeof(Pool));
    pool->small = small;
    Int index = first_fit(pool, size, 0);
    Block *block;
    if (index < pool->blocks.count) {
        block = remove_at(&pool->blocks, a->expandable ? least_growable(pool, index) : index);
    } else if (!(block = ask_driver(a, pool, size))) {
        empty_cache(a);
        a->retries++;
        if (!(block = ask_driver(a, pool, size))) return NULL;
    }
    Int least_remainder = small || a->expandable ? SMALLEST_BLOCK : LARGEST_SMALL_BLOCK + 1;
    if (block->size - size >= least_remainder) pool_add(a, split(a, block, size));
    block->state = ALLOCATED;
    a->allocated += block->size;
    if (a->allocated > a->peak_allocated) a->peak_allocated = a->allocated;
    return block;
}

static void release(Allocator *a, Block *block) {
    if (!block) return;
    a->allocated -= block->size;
    merge(a, block);
}
