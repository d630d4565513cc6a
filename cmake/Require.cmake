# paramd_require(name variable [name variable...])
# Unless each variable is true, fails with the names that are missing and the command that gets them.
function(paramd_require)
  set(missing "")
  while(ARGN)
    list(POP_FRONT ARGN name found)
    if(NOT ${found})
      list(APPEND missing ${name})
    endif()
  endwhile()
  if(missing)
    list(JOIN missing ", " missing)
    execute_process(COMMAND bash ${PROJECT_SOURCE_DIR}/scripts/install-packages.sh build --list
                    OUTPUT_VARIABLE packages)
    # CMake leaves indented lines unwrapped.
    message(FATAL_ERROR " paramd cannot be built without: ${missing}\n"
                        " On Debian 12, this installs all that it needs:\n"
                        "   sudo apt-get install --no-install-recommends ${packages}")
  endif()
endfunction()
