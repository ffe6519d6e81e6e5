#include "memory.h"

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>

namespace paceline {
namespace {

constexpr std::align_val_t kCacheLine{64};
constexpr size_t kHugePage = size_t{2} << 20;

#ifdef PACELINE_SANITIZE
constexpr size_t kMinMappedBytes = SIZE_MAX;  // AddressSanitizer guards only the heap
#else
constexpr size_t kMinMappedBytes = size_t{64} << 10;
#endif

}  // namespace

Mapping::Mapping(size_t bytes) : mapped_bytes_(bytes < kMinMappedBytes ? 0 : bytes + kHugePage) {
  if (mapped_bytes_ == 0) {
    base_ = std::memset(::operator new(bytes, kCacheLine), 0, bytes);
    data_ = static_cast<std::byte*>(base_);
    return;
  }
  base_ = mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base_ == MAP_FAILED) throw std::bad_alloc();
  data_ = static_cast<std::byte*>(base_) + -reinterpret_cast<uintptr_t>(base_) % kHugePage;
#ifdef MADV_HUGEPAGE
  madvise(data_, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);  // whole huge pages only, so nothing is wasted
#endif
}

Mapping::~Mapping() {
  if (mapped_bytes_ == 0)
    ::operator delete(base_, kCacheLine);
  else
    munmap(base_, mapped_bytes_);
}

Scratch::~Scratch() { ::operator delete(data_, kCacheLine); }

void Scratch::grow(size_t bytes) {
  void* grown = ::operator new(bytes, kCacheLine);
  ::operator delete(data_, kCacheLine);
  data_ = grown;
  bytes_ = bytes;
}

}  // namespace paceline
