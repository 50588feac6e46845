/* Prints the error with which Windows would open a named pipe for an administrator, and for the same user without
 * that group. Wine opens a pipe whatever its DACL says, so this reads the DACL and asks for the access check. */
#include <stdio.h>
#include <stdlib.h>
#include <windows.h>
#include <aclapi.h>
#include <sddl.h>

static int check(PSECURITY_DESCRIPTOR descriptor, HANDLE token) {
    GENERIC_MAPPING mapping = {FILE_GENERIC_READ, FILE_GENERIC_WRITE, FILE_GENERIC_EXECUTE, FILE_ALL_ACCESS};
    PRIVILEGE_SET privileges;
    DWORD size = sizeof privileges, granted;
    HANDLE client;
    BOOL allowed;
    if (!DuplicateToken(token, SecurityImpersonation, &client) ||
        !AccessCheck(descriptor, client, FILE_WRITE_DATA, &mapping, &privileges, &size, &granted, &allowed))
        exit(2);
    return allowed ? 0 : ERROR_ACCESS_DENIED;
}

int main(int count, char **arguments) {
    SECURITY_INFORMATION parts = OWNER_SECURITY_INFORMATION | GROUP_SECURITY_INFORMATION | DACL_SECURITY_INFORMATION;
    SID_AND_ATTRIBUTES administrators = {0};
    PSECURITY_DESCRIPTOR descriptor;
    HANDLE pipe, own, restricted;
    if (count != 2) return 2;
    do {
        Sleep(10);
        pipe = CreateFileA(arguments[1], GENERIC_READ | GENERIC_WRITE, 0, NULL, OPEN_EXISTING, 0, NULL);
    } while (pipe == INVALID_HANDLE_VALUE && GetLastError() == ERROR_PIPE_BUSY);
    if (GetSecurityInfo(pipe, SE_KERNEL_OBJECT, parts, NULL, NULL, NULL, NULL, &descriptor) != ERROR_SUCCESS ||
        !ConvertStringSidToSidA("S-1-5-32-544", &administrators.Sid) ||
        !OpenProcessToken(GetCurrentProcess(), TOKEN_ALL_ACCESS, &own) ||
        !CreateRestrictedToken(own, 0, 1, &administrators, 0, NULL, 0, NULL, &restricted))
        return 2;
    printf("%d %d", check(descriptor, own), check(descriptor, restricted));
    return 0;
}
