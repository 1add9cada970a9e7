#pragma once

#include <stdexcept>
#include <string>

#pragma GCC visibility push(default)
namespace anybit {

/// The base of everything that anybit throws. The message is one line and names the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument, attribute or environment variable has a value that cannot be used.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// The request is well formed, but anybit does not implement it.
class Unsupported : public Error {
 public:
  using Error::Error;
};

/// The memory limit or the operating system refused an allocation. Everything stays usable.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// A file or folder cannot be opened or read.
class FileError : public Error {
 public:
  using Error::Error;
};

/// A file was read, but its contents are damaged or contradict each other.
class FormatError : public Error {
 public:
  using Error::Error;
};

}  // namespace anybit
#pragma GCC visibility pop
