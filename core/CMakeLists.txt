paramd_library(core DIRECTORIES .
  LINK paramd::kernels paramd::proto absl::statusor absl::strings absl::str_format
       absl::flat_hash_map absl::flat_hash_set absl::cleanup nlohmann_json::nlohmann_json
       PkgConfig::XXHASH)
