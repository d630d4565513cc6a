file(GLOB protos CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} paramd/v1/*.proto)
list(TRANSFORM protos REPLACE "\\.proto$" ".pb.cc" OUTPUT_VARIABLE messages)
# Named as outputs, or what includes them would be rebuilt one build too late.
list(TRANSFORM protos REPLACE "\\.proto$" ".pb.h" OUTPUT_VARIABLE headers)
list(TRANSFORM protos PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/ OUTPUT_VARIABLE inputs)

add_custom_command(
  OUTPUT ${messages} ${headers}
  COMMAND protobuf::protoc -I${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=. ${inputs}
  DEPENDS ${inputs})

add_library(paramd_proto STATIC ${messages})
add_library(paramd::proto ALIAS paramd_proto)
target_include_directories(paramd_proto SYSTEM PUBLIC
                           $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)
target_link_libraries(paramd_proto PUBLIC protobuf::libprotobuf)

# The data plane has no generated service: transport/grpc/frame.h encodes its frames.
add_library(paramd_service STATIC)
foreach(name coordinator directory)
  set(service ${CMAKE_CURRENT_SOURCE_DIR}/paramd/v1/${name}.proto)
  add_custom_command(
    OUTPUT paramd/v1/${name}.grpc.pb.cc paramd/v1/${name}.grpc.pb.h
    COMMAND protobuf::protoc -I${CMAKE_CURRENT_SOURCE_DIR} --grpc_out=.
            --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN} ${service}
    DEPENDS ${service})
  target_sources(paramd_service PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/paramd/v1/${name}.grpc.pb.cc)
endforeach()
add_library(paramd::service ALIAS paramd_service)
target_link_libraries(paramd_service PUBLIC paramd::proto PkgConfig::GRPC)
