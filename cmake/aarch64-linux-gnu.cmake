# Cross-compiles for 64-bit Arm with Debian's toolchain and its :arm64 libraries.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
# QEMU_CPU chooses the CPU.
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64)
