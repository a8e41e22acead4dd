// An NVTX tool that appends each push and pop to `nvtx_events`.
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <string.h>

char nvtx_events[4096];

static int push_range(const char* name) { return strcat(strcat(nvtx_events, "<"), name) == NULL; }
static int pop_range(void) { return strcat(nvtx_events, ">") == NULL; }

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_export_table) {
  const NvtxExportTableCallbacks* callbacks = get_export_table(NVTX_ETID_CALLBACKS);
  NvtxFunctionTable table;
  unsigned size;
  callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size);
  *table[NVTX_CBID_CORE_RangePushA] = (NvtxFunctionPointer)push_range;
  *table[NVTX_CBID_CORE_RangePop] = (NvtxFunctionPointer)pop_range;
  return 1;
}
