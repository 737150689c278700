// Copies between registers and memory of any alignment. A GPU uses its widest accesses where the address allows.
#pragma once

#include <array>

#include "format/dense.hpp"

namespace blockscale {

#ifdef __CUDACC__
// Single stores to global memory. Written in C++, they are split up to share code with a nearby unaligned path.

__device__ __forceinline__ void store_word(void* to, std::uint32_t word) {
  asm volatile("st.global.u32 [%0], %1;" ::"l"(to), "r"(word));
}

__device__ __forceinline__ void store_word(void* to, uint2 word) {
  asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(to), "r"(word.x), "r"(word.y));
}

__device__ __forceinline__ void store_word(void* to, uint4 word) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(word.x), "r"(word.y), "r"(word.z),
               "r"(word.w));
}

template <class Item>
using WordOf = std::conditional_t<sizeof(Item) % sizeof(uint4) == 0, uint4,
                                  std::conditional_t<sizeof(Item) % sizeof(uint2) == 0, uint2, std::uint32_t>>;

template <class Item>
using WordsOf = std::array<WordOf<Item>, sizeof(Item) / sizeof(WordOf<Item>)>;
#endif

template <class Item>
BLOCKSCALE_INLINE Item load_item(const void* from) {
#ifdef __CUDA_ARCH__
  if (is_aligned(from, sizeof(WordOf<Item>))) {
    WordsOf<Item> words;
    for (std::size_t i = 0; i < words.size(); ++i) words[i] = static_cast<const WordOf<Item>*>(from)[i];
    return bits_as<Item>(words);
  }
  // Hides that both branches read the same bytes, or the compiler keeps only the slow one.
  asm("" : "+l"(from));
#endif
  Item item;
  memcpy(&item, from, sizeof(Item));
  return item;
}

template <class Item>
BLOCKSCALE_INLINE void store_item(void* to, const Item& item) {
#ifdef __CUDA_ARCH__
  if (is_aligned(to, sizeof(WordOf<Item>))) {
    const auto words = bits_as<WordsOf<Item>>(item);
    for (std::size_t i = 0; i < words.size(); ++i) store_word(static_cast<WordOf<Item>*>(to) + i, words[i]);
    return;
  }
#endif
  memcpy(to, &item, sizeof(Item));
}

}  // namespace blockscale
