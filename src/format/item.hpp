// Copies between registers and memory of any alignment. A GPU uses its widest accesses where the address allows.
#pragma once

#include "format/dense.hpp"

namespace blockscale {

template <class Item>
struct alignas(sizeof(Item) < 16 ? sizeof(Item) : 16) AlignedItem {
  Item item;
};

template <class Item>
BLOCKSCALE_INLINE Item load_item(const void* from) {
#ifdef __CUDA_ARCH__
  if (is_aligned(from, alignof(AlignedItem<Item>))) {
    const AlignedItem<Item> aligned = *static_cast<const AlignedItem<Item>*>(from);
    return aligned.item;
  }
#endif
  Item item;
  memcpy(&item, from, sizeof(Item));
  return item;
}

template <class Item>
BLOCKSCALE_INLINE void store_item(void* to, const Item& item) {
#ifdef __CUDA_ARCH__
  if (is_aligned(to, alignof(AlignedItem<Item>))) {
    *static_cast<AlignedItem<Item>*>(to) = {item};
    return;
  }
#endif
  memcpy(to, &item, sizeof(Item));
}

}  // namespace blockscale
