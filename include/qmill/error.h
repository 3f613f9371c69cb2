#pragma once

#include <stdexcept>

namespace qmill {

/// The base of everything that qmill throws. A message is one line that names the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The caller's arguments are wrong, or ask for something that qmill does not implement.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// A file is missing, unreadable or malformed.
class FileError : public Error {
 public:
  using Error::Error;
};

/// A device is absent, or its driver reported a failure.
class DeviceError : public Error {
 public:
  using Error::Error;
};

/// A device has too little free memory. It remains usable.
class OutOfMemory : public DeviceError {
 public:
  using DeviceError::DeviceError;
};

}  // namespace qmill
