// Rust's standard library imports ProcessPrng, which Wine 8 lacks. For tests only; never shipped.

// RtlGenRandom, by its exported name.
unsigned char SystemFunction036(void *buffer, unsigned long length);

__declspec(dllexport) int ProcessPrng(void *buffer, unsigned long long length) {
    return SystemFunction036(buffer, length);
}
