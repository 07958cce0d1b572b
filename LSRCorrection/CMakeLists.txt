set(MODULE_NAME LSRCorrection)

# Slicer leaves a file with an absolute path out of the package without a word, hence RELATIVE.
file(GLOB_RECURSE MODULE_PYTHON_SCRIPTS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" CONFIGURE_DEPENDS
  LSRCorrectionLib/*.py
  lsr_ct/*.py
  )
file(GLOB_RECURSE MODULE_PYTHON_RESOURCES RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" CONFIGURE_DEPENDS
  Resources/*
  lsr_ct/*
  )
list(FILTER MODULE_PYTHON_RESOURCES EXCLUDE REGEX "__pycache__|/[.]|^lsr_ct/.*[.]py$")

slicerMacroBuildScriptedModule(
  NAME ${MODULE_NAME}
  SCRIPTS ${MODULE_NAME}.py ${MODULE_PYTHON_SCRIPTS}
  RESOURCES ${MODULE_PYTHON_RESOURCES}
  WITH_GENERIC_TESTS
  )

if(BUILD_TESTING)
  slicer_add_python_unittest(SCRIPT ${MODULE_NAME}.py)
  slicer_add_python_test(SCRIPT "${CMAKE_CURRENT_SOURCE_DIR}/../Testing/slicer_tests/in_slicer.py")
endif()
