/* `oomcheck.allocator.expandable`. It is a part of allocator.h. */

static Int room_of(const Block *block) { return block->size + (is(block->next, UNMAPPED) ? block->next->size : 0); }

static Int least_growable(const Pool *pool, Int index) {
    while (index + 1 < pool->blocks.count && room_of(free_block(pool, index + 1)) < room_of(free_block(pool, index)))
        index++;
    return index;
}

static void forget_gap(Block *gap) {
    List *gaps = &gap->pool->unmapped;
    Int index = 0;
    while (gaps->items[index] != gap) index++;
    remove_at(gaps, index);
}

static int comes_before(const Block *gap, const Block *other) {
    return gap->range_start != other->range_start ? gap->range_start > other->range_start : gap->address < other->address;
}

static Block *find_space(const Pool *pool, Int size) {
    Block *first = NULL, *found = NULL;
    for (Int index = 0; index < pool->unmapped.count; index++) {
        Block *gap = pool->unmapped.items[index], *start = is(gap->previous, FREE) ? gap->previous : gap;
        Int length = 0;
        for (Block *block = start; block && block->state != ALLOCATED && length < size; block = block->next)
            length += block->size;
        if (length >= size && (!first || comes_before(gap, first))) first = gap, found = start;
    }
    return found;
}

static Block *map(Allocator *a, Block *gap, Int size) {
    size = round_up(size, page_of(a, gap->pool));
    if (size > gap->size) size = gap->size;
    if (!can_take(a, size)) return NULL;
    forget_gap(gap);
    if (size < gap->size) append(&a->arena, &gap->pool->unmapped, split(a, gap, size));
    account(a, 1, size);
    return merge(a, gap);
}

static Block *grow(Allocator *a, Pool *pool, Int size) {
    Block *block = find_space(pool, size);
    if (!block) {
        block = place(a, pool, round_up(a->device_total + a->device_total / 8, page_of(a, pool)), UNMAPPED);
        append(&a->arena, &pool->unmapped, block);
    }
    if (block->state == UNMAPPED) block = map(a, block, size);
    while (block && block->size < size) block = block->next ? map(a, block->next, size - block->size) : NULL;
    if (block) pool_remove(block);
    return block;
}

static void add_gap(Allocator *a, Block *block) {
    block->state = UNMAPPED;
    if (is(block->next, UNMAPPED)) {
        forget_gap(block->next);
        absorb_next(a, block);
    }
    if (is(block->previous, UNMAPPED)) {
        block = block->previous;
        forget_gap(block);
        absorb_next(a, block);
    }
    if (block->previous || block->next) append(&a->arena, &block->pool->unmapped, block);
    else discard(a, block);
}

/* Of one free block. Returns how many pieces of it stay in the pool. */
static int unmap_free_pages(Allocator *a, Block *block) {
    Int page = page_of(a, block->pool), offset = block->address - block->range_start;
    Int start = round_up(offset, page), stop = (offset + block->size) / page * page;
    int pieces = 0;
    if (start >= stop) return 0;
    pool_remove(block);
    if (start > offset) {
        Block *kept = block;
        block = split(a, kept, start - offset);
        pool_add(a, kept);
        pieces++;
    }
    if (block->size > stop - start) {
        pool_add(a, split(a, block, stop - start));
        pieces++;
    }
    account(a, -1, block->size);
    add_gap(a, block);
    return pieces;
}
