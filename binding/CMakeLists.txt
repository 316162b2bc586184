# The cffi module, with the core linked in. It sits beside the package and not inside it, so that
# an installed build also serves Python started in a checkout, where ./lpcoll comes first.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

file(GLOB_RECURSE headers CONFIGURE_DEPENDS *.h ${PROJECT_SOURCE_DIR}/native/*.h)
add_custom_command(
  OUTPUT _lpcoll.c
  COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/generate.py _lpcoll.c
  DEPENDS generate.py exports.txt ${headers})

Python_add_library(_lpcoll MODULE WITH_SOABI _lpcoll.c module.c)
target_link_libraries(_lpcoll PRIVATE core)
# Generated code gets no warnings, and module.c wraps its entry point.
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/_lpcoll.c PROPERTIES
  COMPILE_OPTIONS "-w;-DPyInit__lpcoll=lp_init_cffi_module")
# Bind to this copy of the core even if the process has loaded a liblpcoll as well.
target_link_options(_lpcoll PRIVATE -Wl,-Bsymbolic)
install(TARGETS _lpcoll LIBRARY DESTINATION .)
