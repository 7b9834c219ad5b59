/* Prints a name's IPv4 addresses as `getent ahosts` does, which musl lacks. With no name, it waits. */

#include <arpa/inet.h>
#include <netdb.h>
#include <stdio.h>
#include <unistd.h>

int main(int count, char **words) {
    while (count < 2) {
        pause();
    }
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *found;
    int error = getaddrinfo(words[1], NULL, &hints, &found);
    if (error) {
        fprintf(stderr, "%s\n", gai_strerror(error));
        return 2;
    }
    for (; found; found = found->ai_next) {
        if (found->ai_family == AF_INET) {
            printf("%s STREAM\n", inet_ntoa(((struct sockaddr_in *)found->ai_addr)->sin_addr));
        }
    }
    return 0;
}
