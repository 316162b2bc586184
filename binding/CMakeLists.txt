# The cffi module, with the core linked in. It sits beside the package and not inside it, so that
# an installed build also serves Python started in a checkout, where ./lpcoll comes first.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

file(GLOB_RECURSE headers CONFIGURE_DEPENDS *.h ${PROJECT_SOURCE_DIR}/native/*.h)
add_custom_command(
  OUTPUT _lpcoll.c
  COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/generate.py _lpcoll.c
  DEPENDS generate.py exports.txt ${headers})

file(GLOB shortcut CONFIGURE_DEPENDS shortcut/*.c)
Python_add_library(_lpcoll MODULE _lpcoll.c module.c ${shortcut})
# One build serves every Python from 3.10 on. CMake's own USE_SABI would need CMake 3.26.
set_target_properties(_lpcoll PROPERTIES SUFFIX .${SKBUILD_SOABI}.so)
if(SKBUILD_SABI_COMPONENT)
  target_compile_definitions(_lpcoll PRIVATE Py_LIMITED_API=0x030A0000)
  target_compile_options(_lpcoll PRIVATE -Werror=implicit-function-declaration)
endif()
target_link_libraries(_lpcoll PRIVATE core)
# Generated code gets no warnings, and module.c wraps its entry point.
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/_lpcoll.c PROPERTIES
  COMPILE_OPTIONS "-w;-DPyInit__lpcoll=lp_init_cffi_module")
# Bind to this copy of the core even if the process has loaded a liblpcoll as well.
target_link_options(_lpcoll PRIVATE -Wl,-Bsymbolic)
install(TARGETS _lpcoll LIBRARY DESTINATION .)
